"""Products and linear systems."""
