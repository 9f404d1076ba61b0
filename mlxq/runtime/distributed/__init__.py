"""Generating on several machines."""
