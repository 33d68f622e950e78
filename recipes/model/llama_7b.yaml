# The first LLaMA 7B, with its size's settings. It has Llama 2 7B's dimensions, and half the positions.
defaults: [llama2_7b, _self_]
path: huggyllama/llama-7b
shape: {max_positions: 2048}
