defaults: [pairs, _self_]
source: huggingface/alignment-handbook @ae3f44f, recipes/smollm2; results from the Instruct model's card
hardware: 8 GPUs of a type not stated
ours: [train.weight_decay, data.system]
stand_in: true
