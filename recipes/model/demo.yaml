# The default: SmolLM2-135M-Instruct on the bundled pairs, with our own settings for a few hundred short rows on a CPU.
defaults: [smollm2_135m, _self_]
stages:
  all:
    data: demo
    train: {global_batch: 8, max_length: 512}
  sft:
    model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, template: null}
    data: demo
    train: {epochs: 1, max_length: 512, packing: false}
    full: {train: {lr: 5.0e-5}}
  dpo:
    train: {epochs: 1, max_prompt_length: null}
    loss: {beta: 0.05}
    full: {train: {lr: 3.0e-5}}
    adapter: {train: {lr: 2.0e-4}}
  kto:
    full: {train: {lr: 1.0e-5}}
    adapter: {train: {lr: 2.0e-4}}
  orpo:
    loss: {beta: 1.0}  # This model can answer already, so the preferences get more weight beside the SFT term.
    full: {train: {lr: 3.0e-5}}
    adapter: {train: {lr: 3.0e-4}}
  simpo:
    loss:
      # CPO's usual 0.1 is too weak to reorder answers of a sentence or two.
      beta: "${loss.by_type: {simpo: 2.0, cpo: 0.5}}"
      # With no SFT term, SimPO makes this model's replies run on.
      nll_weight: "${loss.by_type: {simpo: 0.5, cpo: 1.0}}"
    full: {train: {lr: "${loss.by_type: {simpo: 1.0e-5, cpo: 3.0e-5}}"}}
    adapter: {train: {lr: "${loss.by_type: {simpo: 1.0e-4, cpo: 3.0e-4}}"}}
