"""Makes mlx-lm's and mlx-vlm's classes compute what transformers does, where no config can."""
