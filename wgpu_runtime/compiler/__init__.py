"""Turns a `Model` into a `Program`: folding, fusion, placement and ordering."""
