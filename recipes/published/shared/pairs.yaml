# DPO through TRL's trainer of 2023 and 2024.
defaults: [rows, _self_]
deviations:
  tokens: TRL then added its own BOS or EOS to the template's text, and cut a prompt only if its row was too long; here
    the ids are those of serving, and the prompt limit always holds
