"""The three comparisons behind scripts/check_memory.py."""
