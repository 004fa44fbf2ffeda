"""Architectures that have published weights."""
