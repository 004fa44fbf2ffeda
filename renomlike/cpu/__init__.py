"""Kernels for the host, in NumPy and Numba."""
