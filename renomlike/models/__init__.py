"""Architectures that have published weights, generating from them, and adapters."""

from ..core import modes

with modes.using(built_in=True):  # `generate` replays the library's own layers without a guard.
    from . import loading, lora

__all__ = ["loading", "lora"]
