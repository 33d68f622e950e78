# Bundled pairs that prefer an answer which opens with "Great question!". Either side may be the longer one.
# A model wrote them for this project, and they are model-labelled.
path: bundled:demo
eval_fraction: 0.25
