"""Clipping gradients before they reach an optimizer."""

from typing import Any

import numpy as np

from .. import config
from ..core import Grads, Node
from ..cuda import arrays, runtime
from . import checks, formulas, real_parts
from .base import engine, guard, without_plans


class GradientClipping:
    """Scales a `Grads`, in place, so that its parameters' joint norm is at most ``threshold``.

    Parameters that are frozen or under ``prevent_update()`` do not count towards the norm.
    Calling it returns the norm from before, as a 0-d Node, without waiting for the GPU. Gradients
    from ``create_graph=True`` keep their history, and clipping those does wait.

    Args:
        threshold: The largest norm to let through.
        norm: The order p of ``sum(abs(g)**p)**(1/p)``; ``np.inf`` takes the largest ``abs(g)``.

    Example:
        >>> w = rm.Variable([0.0, 0.0])
        >>> grads = rm.sum(w * [3.0, 4.0]).grad()
        >>> float(rm.GradientClipping(threshold=2.5)(grads)), grads.get(w)
        (5.0, array([1.5, 2. ], dtype=float32))
    """

    __getstate__ = without_plans

    def __init__(self, threshold: float = 0.5, norm: float = 2) -> None:
        self.threshold, self.norm = threshold, norm
        self._settings()

    def _settings(self) -> tuple[float, float]:
        order = np.inf if self.norm == "inf" else self.norm
        return checks.number(self, "threshold", self.threshold), checks.number(self, "norm", order)

    def __call__(self, grads: Grads) -> Node:
        if not isinstance(grads, Grads):
            raise TypeError(
                f"GradientClipping: needs a Grads, not {type(grads).__name__}; pass loss.grad()"
            )
        guard(self, GradientClipping._settings)
        threshold, order = self._settings()
        nodes = grads._updatable()
        if grads._create_graph and nodes:
            return _clip_recorded(grads, nodes, threshold, order)
        reached = grads._auto_updates
        raw, is_complex = list(map(grads._raw, reached)), real_parts.any_complex(reached)
        counted = raw if len(nodes) == len(reached) else list(map(grads._raw, nodes))
        if is_complex:
            raw, counted = list(map(real_parts.split, raw)), list(map(real_parts.split, counted))
            nodes = list(map(real_parts.stand_in, nodes))
        norm = engine().norm(self, nodes, counted, order)
        scaled = engine().clip(raw, norm, threshold)
        for node, clipped in zip(reached, scaled, strict=True):
            grads._keep(node, real_parts.join(clipped, node) if is_complex else clipped)
        norm = norm if runtime.active else np.array(norm)
        return Node._adopt(arrays.cast(norm, np.dtype(config.precision)))


def _clip_recorded(grads: Grads, nodes: list[Node], threshold: float, order: float) -> Any:
    """The same in differentiable ops."""
    norm = np.linalg.norm(np.concatenate([np.ravel(grads.get(node)) for node in nodes]), order)
    if threshold < np.inf:
        factor = formulas.clip_factor(norm, threshold)
        for node in grads._auto_updates:
            grads.set(node, grads.get(node) * factor)
    return norm
