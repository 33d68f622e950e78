defaults: [rows, _self_]
source: princeton-nlp/MeZO @552cb1b, large_models/
hardware: 1 x A100 80GB
recipe:
  model: opt_13b
  model.template: question_answer
  data: sst2
  data.first_rows: 1000
  train: {global_batch: 16, max_steps: 20000, seed: 0}
  train.schedule: constant
  train.warmup_ratio: 0.0
ours: [train.weight_decay]
deviations:
  task: the original went on with "It was", and compared only "terrible" and "great"; here the answer is "negative" or
    "positive", and the loss is over the whole vocabulary
  rows: the first 1,000 rows train, where the original drew 1,000; the last step's weights are kept, where it chose the
    best of five on 500 more rows
