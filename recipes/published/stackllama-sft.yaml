defaults: [shared/stream@_here_, _self_]
title: StackLLaMA SFT
source: huggingface/trl @d8ae4d08c, examples/stack_llama; huggingface/blog @06fa50f, stackllama.md
hardware: 8 GPUs of a type not stated
recipe:
  stage: sft
  method: int8
  model: stackllama
notes:
  - The batch is the script's default at its release. It was later 4 a device, not 16; which of them was used is unknown.
