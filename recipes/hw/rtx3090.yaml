# NVIDIA GeForce RTX 3090.
card: RTX 3090
# The lowest total in PyTorch programs' public logs, which show 24259 to 24268 MiB.
memory_gib: 23.69
# From PyTorch programs' public logs.
compute_capability: 8.6
# From llm.c @0e69e3a, llmc/mfu.h.
# Scaled from the 3090 Ti, accumulating in fp32.
tflops: 71
