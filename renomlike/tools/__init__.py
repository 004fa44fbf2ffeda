"""Aids for looking into, checking and tuning a model."""
