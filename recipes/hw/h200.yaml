# NVIDIA H200.
card: H200
# The lowest total in PyTorch programs' public logs, which show 143156 MiB.
memory_gib: 139.8
# From PyTorch programs' public logs.
compute_capability: 9.0
# From the ml-engineering open book @744d01e, compute/accelerator/README.md.
# The SXM board.
tflops: 989
