"""Types, layouts and nested containers: what every part shares, with no device code."""
