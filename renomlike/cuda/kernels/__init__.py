"""Launchers for the kernels in the top-level ``cuda/`` folder."""
