# The visible GPUs, as nvidia-smi reports them; the CPU when there is none.
device: null
