"""Compiled programs, and the storage, plans and workers that run them."""
