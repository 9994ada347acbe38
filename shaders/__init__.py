"""WGSL templates, by operator family."""
