"""Activation functions that work element by element."""

from typing import Any

from ..core import Pointwise
from ..core.grads import Grads
from ..cuda import fusion
from ..cuda.runtime import Array


class relu(Pointwise):
    """``max(x, 0)``. The gradient at 0 is 0.

    Example:
        >>> rm.relu(np.array([-1, 2]))
        relu([0., 2.], dtype=float32)
    """

    reads = ("y",)

    @staticmethod
    def forward(xp: Any, x: Array) -> Array:
        return xp.maximum(x, 0)

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array) -> Any:
        return (lambda: dy * (y > 0),)

    @classmethod
    def _oper_gpu(cls, x: Array) -> Any:
        # After batch norm the sign is recomputed from values that backward reads anyway.
        y = super()._oper_gpu(x)
        return y, x if fusion.is_waiting(x) and x.anchored else None

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        if fusion.is_waiting(self._extra):
            self._saved()[0] = super()._oper_gpu(self._extra)
        super()._backward_gpu(context, dy, **kwargs)
