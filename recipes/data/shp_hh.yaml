# Two of the three sets of the KTO paper's Archangel models (ContextualAI/HALOs @83d93ee). Each has a held-out split.
mix:
  - path: stanfordnlp/SHP
    split: train
    eval_first_rows: 1000  # Ours.
    columns: {prompt: history, answers: [human_ref_A, human_ref_B], winner: labels}
    labels: {first: 1, second: 0}
  - {path: Anthropic/hh-rlhf, split: train, eval_first_rows: 1000}
