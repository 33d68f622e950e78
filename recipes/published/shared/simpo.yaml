# The runs of the SimPO paper's repository.
defaults: [rows, _self_]
source: princeton-nlp/SimPO @1b3e8f3, training_configs and README.md
hardware: 4 x H100
recipe:
  stage: simpo
  method: full
ours: [train.weight_decay]
deviations:
  tokens: the original rendered the prompt and each answer apart, so the assistant's header counted among the answer's
    tokens, and cut a prompt only if its row was too long; here the ids are those of serving, and the prompt limit
    always holds
