"""Traces and their formats, `plan`, `compare` and the tuner."""
