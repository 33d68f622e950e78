# NVIDIA A100 40 GB.
card: A100
# The lowest total in PyTorch programs' public logs, which show 40326 to 40536 MiB.
memory_gib: 39.38
# From PyTorch programs' public logs.
compute_capability: 8.0
# From Lightning-AI/pytorch-lightning @0099032, src/lightning/fabric/utilities/throughput.py.
tflops: 312
