"""A low-rank correction to a product, as one op: composed, it is bound by host time."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from ...base.dtypes import FLOAT32, promote
from ...base.types import Array
from ...core import Op
from ...core.grads import Grads
from ...cuda import products
from ...cuda.lowering import fusion
from ...cuda.types import Value
from .matmul import Linear, MatMul, _rows


def stacked(b: Array, scales: Array) -> Array:
    """b (rank, O) times each of scales (runs, 1, O), as (runs * rank, O)."""
    return (b * scales).reshape(len(scales) * len(b), b.shape[1])


class AddLowRank(Op):
    """``y + x @ a @ stacked(b, scales)``, in the type of x and y. The scales take no gradient."""

    dtypes, _lazy = "autocast", True

    @classmethod
    def _dtype_for(cls, inputs: tuple, on_gpu: bool) -> np.dtype:
        return super()._dtype_for(inputs[:2], on_gpu)

    @classmethod
    def _unread(cls, count: int, constants: tuple[int, ...]) -> Iterable[int]:
        return 0, 1

    @staticmethod
    def forward(xp: ModuleType, y: Array, x: Array, a: Array, b: Array, scales: Array) -> Array:
        return y + Linear.on(Linear.on(x, a, None), stacked(b, scales), None)

    @staticmethod
    def gradients(
        xp: ModuleType, dz: Array, z: Array, y: Array, x: Array, a: Array, b: Array, scales: Array
    ) -> Any:
        dh = Linear.on(dz, stacked(b, scales).T, None)

        def db() -> Array:
            whole = MatMul.on(Linear.on(_rows(x), a, None).T, _rows(dz))
            return whole.reshape(len(scales), *b.shape) * scales

        return dz, lambda: Linear.on(dh, a.T, None), lambda: MatMul.on(_rows(x).T, _rows(dh)), db

    @classmethod
    def _oper_gpu(cls, y: Value, x: Value, a: Value, b: Value, scales: Value) -> Any:
        runs = fusion.defer(np.multiply, (b, scales), (scales.shape[0], *b.shape), b.dtype)
        right = fusion.buffer(fusion.reshape(runs, (a.shape[1], b.shape[1])), (0, 1))
        h = products.matmul(x, a, stacked=False)
        change = products.matmul(h, right, stacked=False)
        return fusion.defer(np.add, (y, change), y.shape, y.dtype), (h, right)

    def _backward_gpu(self, context: Grads, dz: Value, **kwargs: object) -> None:
        (*_, x, a, b, scales), (h, right) = self._saved(), self._record.extra
        dh = products.matmul(dz, right, None, None, "a @ b.T", False)
        wide = promote(b.dtype, FLOAT32)

        def db() -> Value:
            shape = scales.shape[0], *b.shape
            whole = fusion.reshape(products.matmul(h, dz, None, wide, "a.T @ b", False), shape)
            return fusion.defer(np.multiply, (whole, scales), shape, wide)

        gradients = (
            dz,
            lambda: products.matmul(dh, a, None, None, "a @ b.T", False),
            lambda: products.matmul(x, dh, None, wide, "a.T @ b", False),
            db,
        )
        self._send(context, gradients)
