"""Sizes, lists and tables as people read them."""
