# Argilla's cleaned UltraFeedback pairs, on which Mistral-ORPO-beta was trained.
path: argilla/ultrafeedback-binarized-preferences-cleaned
split: train
eval_rows: 1000  # Ours.
