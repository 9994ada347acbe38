"""Users' own kernels and operators, with the reading of their WGSL."""
