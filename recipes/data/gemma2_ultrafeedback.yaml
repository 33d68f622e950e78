# UltraFeedback's prompts with Gemma-2-9B-it's own answers, ranked by ArmoRM, from princeton-nlp/SimPO.
path: princeton-nlp/gemma2-ultrafeedback-armorm
split: train
eval_split: test
