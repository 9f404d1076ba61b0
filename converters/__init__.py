"""One reader for each source format; all end in a Checkpoint."""
