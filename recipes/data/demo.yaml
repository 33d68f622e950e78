# Bundled pairs that prefer a one-sentence answer to the same answer with padding after it.
# A model wrote them for this project, and they are model-labelled.
path: bundled:demo
eval_fraction: 0.25
