# NVIDIA V100 16 GB.
card: V100
# The lowest total in PyTorch programs' public logs, which show 16130 to 16160 MiB.
memory_gib: 15.75
# From PyTorch programs' public logs.
compute_capability: 7.0
# From Lightning-AI/pytorch-lightning @0099032, src/lightning/fabric/utilities/throughput.py.
# The SXM2 board; PCIe reaches 112.
tflops: 125
