"""The commands, by family. Each imports what it needs when it runs, so the light ones answer at once."""
