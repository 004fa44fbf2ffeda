"""Expressions as data, for the devices to lower."""
