"""A checkpoint's tensors, which are read only when, and only as far as, they are needed."""
