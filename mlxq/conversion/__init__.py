"""From a checkpoint to a finished MLX folder."""
