# NVIDIA A100 80 GB.
card: A100
# The lowest total in PyTorch programs' public logs, which show 81038 to 81251 MiB.
memory_gib: 79.13
# From the gpu-specs table @097f0fb, specs.md.
compute_capability: 8.0
# From Lightning-AI/pytorch-lightning @0099032, src/lightning/fabric/utilities/throughput.py.
tflops: 312
