"""The C kernels and the layers that call them."""
