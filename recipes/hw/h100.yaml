# NVIDIA H100 80 GB.
card: H100
# The lowest total in PyTorch programs' public logs, which show 81079 to 81089 MiB.
memory_gib: 79.17
# From PyTorch programs' public logs.
compute_capability: 9.0
# From Lightning-AI/pytorch-lightning @0099032, src/lightning/fabric/utilities/throughput.py.
# The SXM board; PCIe reaches 756.
tflops: 989
