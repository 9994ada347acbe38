"""Matrix products, determinants and Fourier transforms."""
