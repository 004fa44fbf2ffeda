"""Indexing and its adjoint."""

import operator
from typing import Any

from ..core import Node, Op
from ..core.table import implements
from ..cuda.layout import Shape
from ..cuda.runtime import Array


class GetItem(Op):
    reads, dtypes, views = (), "any", True

    @staticmethod
    def forward(xp: Any, x: Array, index: Any) -> Array:
        return x[index]

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, x: Array, index: Any) -> Any:
        return (lambda: Scatter.on(dy, index=index, shape=x.shape),)


class Scatter(Op):
    """Zeros of a shape, with the values added at an index."""

    reads, dtypes = (), "any"

    @staticmethod
    def forward(xp: Any, values: Array, index: Any, shape: Shape) -> Array:
        y = xp.zeros(shape, values.dtype)
        parts = index if type(index) is tuple else (index,)
        if all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            y[index] = values
        else:
            xp.add.at(y, index, values)
        return y

    @staticmethod
    def gradients(xp: Any, dy: Array, y: Array, values: Array, index: Any, shape: Shape) -> Any:
        return (lambda: GetItem.on(dy, index=index),)


@implements(operator.getitem)
def getitem(x: Any, index: Any) -> Node:
    return GetItem.apply(x, index=index)
