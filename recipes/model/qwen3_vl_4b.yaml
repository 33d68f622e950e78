# Qwen3-VL-4B, which sees images, with its size's settings. Every stage starts from the chat model.
# An image takes a token for each 32 x 32 pixels, so shrink large ones, as with images.max_side=768.
path: Qwen/Qwen3-VL-4B-Instruct
shape: {config: qwen3_vl_4b}
