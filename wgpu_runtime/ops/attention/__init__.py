"""Attention, rotary embeddings and recurrent cells."""
