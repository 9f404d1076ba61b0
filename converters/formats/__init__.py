"""One reader for each family of checkpoints."""
