"""A checkpoint as a network that runs with one weight in memory at a time."""
