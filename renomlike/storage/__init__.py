"""File formats, as trees of plain arrays."""
