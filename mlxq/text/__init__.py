"""The tokenizer, and text to calibrate and to score on."""
