# The CPU, planned against this machine's RAM. With hw.devices=2, two ranks share that RAM.
device: cpu
