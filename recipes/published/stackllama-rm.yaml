defaults: [shared/rows@_here_, _self_]
title: StackLLaMA reward model
source: huggingface/trl @d8ae4d08c, examples/stack_llama; huggingface/blog @06fa50f, stackllama.md
hardware: 8 x A100, a few hours
after: [stackllama-sft]
stand_in: true
recipe:
  stage: reward
  method: lora
  model: stackllama
  data.overlong: drop
deviations:
  adapter: the original merged the SFT adapter into unquantized weights; here it stays frozen on the base that it was
    trained on, with that base's rounding
results:
  - {name: Held-out accuracy, value: 0.67, figure: accuracy}
