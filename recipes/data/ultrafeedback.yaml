# The preference pairs of Zephyr and SmolLM2, with the splits of the alignment handbook's recipes.
path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs
eval_split: test_prefs
about: {rows: 61135, pairs: true}  # For planning. As `datasets` prints the split, in public logs.
