# The preference pairs of Zephyr and SmolLM2, with the splits of the alignment handbook's recipes.
path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs
eval_split: test_prefs
