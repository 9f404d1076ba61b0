"""Text to calibrate and to score on."""
