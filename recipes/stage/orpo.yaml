# @package _global_
# ORPO: SFT on the chosen answers, plus beta times an odds-ratio loss on the pairs. Beta is the paper's lambda.
data: ultrafeedback
loss: {type: orpo, beta: 0.1, nll_on_prompt: true}  # As in TRL and in xfactlab/orpo @208d2d6.
train: {global_batch: 32}  # Mistral-ORPO-beta, same source.
