"""The few networks that mlx-lm lacks."""
