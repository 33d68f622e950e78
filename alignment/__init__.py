"""Align an open language model on whatever GPUs you have."""

import logging
import os
import sys

from alignment.moves import Moves

__version__ = "0.1.0"

sys.meta_path.insert(0, Moves())

# Set before any Hugging Face library is imported, since they read it once.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Likewise for torch. By default its idle threads spin for so long that sharing a core with any other program makes
# training on a CPU up to a hundred times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# On a processor with AVX512-bf16, importing bitsandbytes would ask the Hub for a kernel that training never uses.
_NO_KERNEL = f"kernels-community/quantization-bitsandbytes={os.devnull}"
if _NO_KERNEL not in os.environ.get("LOCAL_KERNELS", ""):
    os.environ["LOCAL_KERNELS"] = ":".join(filter(None, (_NO_KERNEL, os.environ.get("LOCAL_KERNELS"))))
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It warns of going without.
