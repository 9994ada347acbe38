"""Reductions, prefix scans and sorting."""
