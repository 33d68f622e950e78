defaults: [stream, _self_]
source: huggingface/alignment-handbook @ae3f44f, recipes/smollm2
hardware: 8 GPUs of a type not stated
ours: [train.weight_decay, data.system]
notes: ["The Instruct model's tokenizer brings its template, which adds SmolLM's system turn. Adapters take plain chatml."]
