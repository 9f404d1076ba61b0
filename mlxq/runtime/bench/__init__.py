"""Timing generation."""
