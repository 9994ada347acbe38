"""Operators that rearrange, gather, scatter or select elements."""
