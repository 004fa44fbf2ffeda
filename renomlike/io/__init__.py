"""Files, and other libraries' arrays and weights."""
