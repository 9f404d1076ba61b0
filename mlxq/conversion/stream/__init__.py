"""--stream: one forward sweep, for which the source need never be on the disk whole."""
