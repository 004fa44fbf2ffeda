"""Models and layers: they hold the state, and call ops for the maths."""
