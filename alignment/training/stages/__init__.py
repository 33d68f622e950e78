"""One module per stage, each a thin subclass of a TRL trainer."""
