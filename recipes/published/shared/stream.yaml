# SFT through TRL's packed data set of 2023 and 2024.
defaults: [rows, _self_]
recipe:
  train.assistant_only: false
deviations:
  packing: the original cut one stream of text into full rows, with attention across conversations; here a row holds
    whole conversations that never see each other, and one longer than a row is cut
