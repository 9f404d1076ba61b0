"""Describing a source without converting it."""
