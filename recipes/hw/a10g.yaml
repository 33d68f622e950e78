# NVIDIA A10G.
card: A10G
# The lowest total in PyTorch programs' public logs, which show 22516 MiB.
memory_gib: 21.98
# From PyTorch programs' public logs.
compute_capability: 8.6
# From a third party's table that cites the A10G datasheet.
# A weak source; 125 is the figure of the A10, another GPU.
tflops: 70
