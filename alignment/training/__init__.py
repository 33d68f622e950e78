"""What goes above TRL's trainers: batching, the reference, guards and checkpoints."""
