"""Each API translates its requests in and the engine's events out."""
