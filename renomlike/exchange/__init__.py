"""Values, weights and models for other libraries."""
