# RLAIF-V: pairs of answers to a question about one image.
path: openbmb/RLAIF-V-Dataset
split: train
columns: {prompt: question, chosen: chosen, rejected: rejected, images: image}
about: {rows: 83000, pairs: true}  # For planning. "83k+" in huggingface/blog @0967b4d, dpo_vlm.md.
