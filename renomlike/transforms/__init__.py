"""Functions that take a function and change how it runs."""
