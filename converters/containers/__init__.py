"""The files of a source: finding them, and reading tensors from their bytes."""
