# NVIDIA A40.
card: A40
# The lowest total in PyTorch programs' public logs, which show 45416 MiB.
memory_gib: 44.35
# From PyTorch programs' public logs.
compute_capability: 8.6
# From https://hmc-tech.com/gpu/nvidia-a100-vs-nvidia-a40.
tflops: 149.7
