"""Runs programs: `Worker`, `ModelStorage`, record and replay."""
