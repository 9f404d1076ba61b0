"""Load an MLX folder and generate from it."""
