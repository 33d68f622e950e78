# NVIDIA GB10, as in the DGX Spark. Its memory is the host's RAM. Plans give no time, as no peak TFLOPS is published.
card: GB10
# The lowest total in PyTorch programs' public logs, which show 122571 to 124614 MiB.
memory_gib: 119.69
# From PyTorch programs' public logs.
compute_capability: 12.1
