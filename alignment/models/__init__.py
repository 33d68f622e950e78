"""Loading and saving models, and the forward pass below the trainers."""
