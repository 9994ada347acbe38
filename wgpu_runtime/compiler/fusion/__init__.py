"""Passes that replace a pattern of layers by one layer."""
