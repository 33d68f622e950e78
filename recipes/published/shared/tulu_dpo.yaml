defaults: [rows, _self_]
source: allenai/open-instruct @3dd7a07da, docs/tulu3.md; results from the Llama-3.1-Tulu-3 model card
ours: [data.eval_rows, train.max_grad_norm, train.seed]
deviations:
  data.eval_rows: 1,000 pairs are held out for the verdict, where the original trained on all
notes: ["Beta 5 belongs with the length-normalised loss, and does not carry over to `sigmoid`."]
