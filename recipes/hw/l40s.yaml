# NVIDIA L40S.
card: L40S
# The lowest total in PyTorch programs' public logs, which show 45589 MiB.
memory_gib: 44.52
# From PyTorch programs' public logs.
compute_capability: 8.9
# From the ml-engineering open book @744d01e, compute/accelerator/README.md.
tflops: 362
