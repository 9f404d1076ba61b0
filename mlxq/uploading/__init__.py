"""A finished folder on its way to the Hugging Face Hub."""
