# gpt-oss-20b, with its size's settings, a lower rank and no router loss. Every stage starts from the chat model.
path: openai/gpt-oss-20b
shape: {config: gpt_oss_20b}
adapter:
  lora: {r: 8}  # Each of a layer's 32 experts has an adapter of this rank.
# Ours. TRL would add the load-balancing loss at the config's weight of 0.9, where Qwen3's is 0.001. Even a balanced
# router then adds 3.6, beside a DPO loss of 0.69. ORPO, SimPO and reward models leave it out in any case.
stages:
  sft: &no_router_loss {trl: {router_aux_loss_coef: 0}}
  dpo: *no_router_loss
  kto: *no_router_loss
  rloo: *no_router_loss
  grpo: *no_router_loss
  ppo: *no_router_loss
