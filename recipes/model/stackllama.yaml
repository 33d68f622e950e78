# StackLLaMA: LLaMA 7B on Stack Exchange. Run `alignment pipeline`, or give later stages the sft run as model.path.
# The pipeline ends with rloo; `stages=[sft,reward,ppo]` ends it as the original did.
# Settings: huggingface/trl @d8ae4d08c, examples/stack_llama. Those of rloo are carried over from its PPO run.
defaults: [llama_7b, _self_]
template: question_answer
pipeline: [sft, reward, rloo]
stages:
  all:
    data: stack_exchange_rl
    lora: {alpha: 32, dropout: 0.05, targets: [q_proj, v_proj]}  # PEFT's default targets for Llama.
  sft:
    data: stack_exchange_sft
    train: {max_steps: 5000, max_length: 1024, packing: true, warmup_steps: 100, weight_decay: 0.05}
    adapter: {train: {lr: 1.0e-5}}
  reward:
    data: stack_exchange_reward
    train: {global_batch: 32, max_length: 512, warmup_ratio: 0.0, weight_decay: 0.001}
    lora: {r: 8, dropout: 0.1}
  rloo: &online
    data: stack_exchange_prompts
    train: {max_length: 640, max_prompt_length: 512, schedule: constant, warmup_ratio: 0.0, seed: 0}
    loss: {beta: 0.2}
    online: {max_new_tokens: 128}
    adapter: {train: {lr: 1.4e-5}}
  ppo:
    <<: *online
    train: {global_batch: 64, max_length: 640, max_prompt_length: 512, schedule: constant, warmup_ratio: 0.0, seed: 0,
      max_grad_norm: 0.0}
    online: {max_new_tokens: 128, stop_kl: 0.15}  # It stopped at 1.5 times its target of 0.1.
    ppo: {kl_target: 6}
