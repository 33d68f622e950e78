# UltraFeedback's prompts with Llama-3-8B-Instruct's own answers, from princeton-nlp/SimPO.
path: princeton-nlp/llama3-ultrafeedback
split: train
eval_split: test
