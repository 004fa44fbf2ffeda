"""Data sets, and cutting them into batches."""

from ..core import modes

with modes.using(built_in=True):  # These warn of an assigned argument, unlike users' subclasses.
    from . import augment, collate, distributor

__all__ = ["augment", "collate", "distributor"]
