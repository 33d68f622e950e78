defaults: [rows, _self_]
source: allenai/open-instruct @3dd7a07da, docs/tulu3.md; results from the Llama-3.1-Tulu-3 model card
ours: [data.eval_rows, train.max_grad_norm]
deviations:
  loss: the original summed the loss over tokens, an option since removed; here it is their mean over the step
  data.eval_rows: 1,000 rows are held out for the verdict, where the original trained on all
