"""Elementwise operators, casts, generators, and the strided copy."""
