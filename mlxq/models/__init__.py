"""The bridges to mlx-lm's and mlx-vlm's classes, their corrections, and networks that they lack."""
