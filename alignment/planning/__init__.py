"""How a recipe is carried out on given hardware. Never imports torch."""
