"""Jupyter views."""
