# NVIDIA Tesla T4.
card: T4
# The lowest total in PyTorch programs' public logs, which show 14931 to 15102 MiB.
memory_gib: 14.58
# From PyTorch programs' public logs.
compute_capability: 7.5
# From Lightning-AI/pytorch-lightning @0099032, src/lightning/fabric/utilities/throughput.py.
tflops: 65
