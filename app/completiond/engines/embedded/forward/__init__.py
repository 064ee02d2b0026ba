"""A step's forward pass through torch. `cpu` has the same as compiled kernels."""
