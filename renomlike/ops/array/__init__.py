"""Ops that pick, move and join elements."""
