# Bundled pairs, written and labelled by a model for this project. See docs/running.md.
path: bundled:demo
eval_fraction: 0.2
