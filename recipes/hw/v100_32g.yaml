# NVIDIA V100 32 GB.
card: V100
# The lowest total in PyTorch programs' public logs, which show 32510 MiB.
memory_gib: 31.74
# From PyTorch programs' public logs.
compute_capability: 7.0
# From Lightning-AI/pytorch-lightning @0099032, src/lightning/fabric/utilities/throughput.py.
# The SXM2 board; PCIe reaches 112 and the V100S 130.
tflops: 125
