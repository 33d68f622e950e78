# Idefics 9B, whose text attends to images through a perceiver and gated cross-attention, with its size's settings.
# Every stage starts from the base model, so give the later ones your SFT run as model.path.
path: HuggingFaceM4/idefics-9b
template: idefics_base
shape: {config: idefics_9b}
