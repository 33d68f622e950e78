# Bundled pairs about a drawn shape, which prefer the answer that names its colour. Only the image tells which that is.
# `drawn` in scripts/image_study.py made the images.
path: bundled:demo_images
eval_fraction: 0.25
