"""Pooling, and the ops that undo it."""
