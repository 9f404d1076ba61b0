"""LoRA and DoRA adapters, merged into a checkpoint."""
