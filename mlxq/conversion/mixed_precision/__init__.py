"""Sharing out a number of bytes among the layers, by what each one's errors cost."""
