"""The workloads, each written once for every library.

``nn`` is ``ours``, ``peer`` or ``jitted``: a module of thin adapters that build each library's own
layers from the same weights, which are given in PyTorch's layout. ``nn.xp`` is its array module.
"""

from . import generative, language, science, sparse, vision
from .building import RATES, WORKLOADS

__all__ = ["RATES", "WORKLOADS", "generative", "language", "science", "sparse", "vision"]
