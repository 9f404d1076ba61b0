"""Sharing out a number of bytes among the layers."""
