"""Data sets, and cutting them into batches."""
