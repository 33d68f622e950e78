# Idefics2 8B, which sees images, with its size's settings. Every stage starts from the chat model.
path: HuggingFaceM4/idefics2-8b
shape: {config: idefics2_8b}
