"""Shrink a language model to MLX group-quantized weights, run it, and see what was lost."""
