"""The Hugging Face Hub: its client, and downloads from it."""
