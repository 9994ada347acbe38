"""Array functions, their tracing into models, and users' own kernels."""
