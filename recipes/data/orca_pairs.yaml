# Intel's Orca pairs, with the splits of the alignment handbook's comparison of DPO, IPO and KTO.
path: HuggingFaceH4/orca_dpo_pairs
split: train_prefs
eval_split: test_prefs
