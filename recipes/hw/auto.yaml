# The visible cards, as nvidia-smi reports them; the processor when there is none.
device: null
