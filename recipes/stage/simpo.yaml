# @package _global_
# SimPO ranks answers by their mean log-probability. loss.type=cpo ranks by the sum, and adds SFT on the chosen ones.
data: ultrafeedback
loss:
  type: simpo
  # SimPO's are in the range of its published runs (princeton-nlp/SimPO @1b3e8f3). CPO's are TRL's defaults.
  beta: "${loss.by_type: {simpo: 2.0, cpo: 0.1}}"
  gamma_beta_ratio: "${loss.by_type: {simpo: 0.5, cpo: null}}"
  nll_weight: "${loss.by_type: {simpo: null, cpo: 1.0}}"
