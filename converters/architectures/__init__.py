"""A config and tensor names, from transformers' terms to the MLX class's."""
