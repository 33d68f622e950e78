# NVIDIA GeForce RTX 4090.
card: RTX 4090
# The lowest total in PyTorch programs' public logs, which show 24084 to 24563 MiB.
memory_gib: 23.51
# From PyTorch programs' public logs.
compute_capability: 8.9
# From llm.c @0e69e3a, llmc/mfu.h.
# Accumulating in fp32.
tflops: 165.2
