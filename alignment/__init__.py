"""Align an open language model on whatever GPUs you have."""

import os

__version__ = "0.1.0"

# Set before any Hugging Face library is imported, since they read it once.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Likewise for torch. By default its idle threads spin for so long that sharing a core with any other program makes
# training on a CPU up to a hundred times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
