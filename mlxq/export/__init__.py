"""From an MLX folder back to other formats."""
