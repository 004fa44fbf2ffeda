"""The ufuncs of ``scipy.special``: one op, and a table of slopes that is closed under itself."""
