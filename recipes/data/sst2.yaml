# SST-2 as a question with a one-word answer, for sft: a sentence from a film review, then positive or negative.
path: SetFit/sst2
split: train
eval_split: validation
columns: {prompt: text, completion: label_text, label: ''}
