"""Batches, the rollout and replay buffers, and the normalisers."""
