"""Sources that are already quantized."""
