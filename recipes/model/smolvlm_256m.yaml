# SmolVLM-256M, which sees images, with its size's settings. Every stage starts from the chat model.
# Its processor cuts an image into up to 17 tiles of 64 tokens. images.processor.do_image_splitting=false makes it one.
path: HuggingFaceTB/SmolVLM-256M-Instruct
shape: {config: smolvlm_256m}
stages:
  all:
    train: {max_length: 2048}
