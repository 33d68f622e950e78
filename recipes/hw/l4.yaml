# NVIDIA L4.
card: L4
# The lowest total in PyTorch programs' public logs, which show 22700 MiB.
memory_gib: 22.16
# From PyTorch programs' public logs.
compute_capability: 8.9
# From Lightning-AI/pytorch-lightning @0099032, src/lightning/fabric/utilities/throughput.py.
tflops: 121
