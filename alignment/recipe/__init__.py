"""What the experiment is: the schema, and composing it from Hydra groups. Never imports torch."""
