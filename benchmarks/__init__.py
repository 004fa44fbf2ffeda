"""Timings beside PyTorch. docs/performance.md gives the method and the commands."""
