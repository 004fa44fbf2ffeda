"""Picking by id: rows of an embedding table, or one item of each row."""

from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ...base.layout import Shape
from ...base.types import Array, Thunks
from ...core import Node, Op
from ...core.grads import Grads
from ...core.interception import interceptable
from ...cpu import axis as host
from ...cuda.kernels import axis as device
from ...cuda.lowering import assembly, fusion
from ...cuda.types import Value
from ..array.shape import reshape
from ..ids import as_ids
from ..operands import shape_of


def _rows(ids: np.ndarray, step: int) -> np.ndarray:
    return ids + step * np.arange(ids.size).reshape(ids.shape) if step else ids


def _as_axis(ids: Array, rows: int, columns: int, step: int) -> tuple[Array, Shape]:
    """Device ids for the middle axis of a view of the table, and that view."""
    if step:
        return fusion.reshape(ids, (ids.size, 1, 1)), (ids.size, step, columns)
    return fusion.reshape(ids, (1, ids.size, 1)), (1, rows, columns)


class GatherRows(Op):
    """Row ``p * step + id`` of a matrix, for id number p."""

    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: ModuleType, table: Array, ids: Array, step: int = 0) -> Array:
        return table.take(_rows(ids, step), 0)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, table: Array, ids: Array, step: int = 0
    ) -> Thunks:
        return (lambda: ScatterRows.on(dy, ids=ids, rows=table.shape[0], step=step),)

    @classmethod
    def _oper_gpu(cls, table: Value, ids: Array, step: int = 0) -> Value:
        along, view = _as_axis(ids, table.shape[0], table.shape[1], step)
        return assembly.gather(table, along, view, (*ids.shape, view[2]))

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        rows = self._record.inputs[0].shape[0]
        self._send(context, [ScatterRows._oper_gpu(dy, rows=rows, **self._record.options)])


class ScatterRows(Op):
    """The adjoint of `GatherRows`."""

    reads, dtypes, _lazy = (), "any", True

    @staticmethod
    def forward(xp: ModuleType, values: Array, ids: Array, rows: int, step: int = 0) -> Array:
        return host.scatter(
            values, _rows(ids, step).reshape(1, -1, 1), (1, rows, values.shape[-1])
        )[0]

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, values: Array, ids: Array, rows: int, step: int = 0
    ) -> Thunks:
        return (lambda: GatherRows.on(dy, ids=ids, step=step),)

    @classmethod
    def _oper_gpu(cls, values: Value, ids: Array, rows: int, step: int = 0) -> Value:
        along, view = _as_axis(ids, rows, values.shape[-1], step)
        return device.scatter(values, along, view, (rows, view[2]))


class lookup(GatherRows):
    """``w[ids]``: ids of any shape (...) and a table w (I, O) give (..., O).

    An id outside ``range(I)`` is an IndexError. Ids that are on the GPU raise it at the next read
    on the host.

    Example:
        >>> rm.lookup([[0, 2, 2]], np.eye(3, 5)).shape
        (1, 3, 5)
    """

    def __new__(cls, ids: ArrayLike, w: ArrayLike) -> Self:
        return cls.apply(w, ids=ids)

    @classmethod
    def _apply(cls, inputs: tuple, options: dict[str, Any]) -> Any:
        # The ids are converted only here, so that an interceptor can tell where they came from.
        shape = shape_of(inputs[0])
        if len(shape) != 2 or shape[0] == 0:
            raise ValueError(f"{cls.__name__}: w is {shape} but must be (ids, features); reshape")
        return super()._apply(inputs, {"ids": cls._ids(options["ids"], shape[0])})

    @classmethod
    def _ids(cls, ids: ArrayLike, size: int) -> Array:
        return as_ids(cls.__name__, ids, size)


class embedding(lookup):
    """ReNom's form of `lookup`: ids x (N, 1), which may be floats, and w (I, O) give (N, O).

    Example:
        >>> rm.embedding(np.array([[0.0], [2.0]]), np.eye(3, 5)).shape
        (2, 5)
    """

    def __new__(cls, x: ArrayLike, w: ArrayLike) -> Self:
        if shape_of(x)[1:] != (1,):
            raise ValueError(
                f"embedding: x is {shape_of(x)} but must be (N, 1); for ids of any shape use "
                "rm.Lookup or rm.lookup"
            )
        return cls.apply(w, ids=x)

    @classmethod
    def _ids(cls, ids: ArrayLike, size: int) -> Array:
        return super()._ids(ids, size).ravel()


@interceptable
def select_item(x: ArrayLike, ids: ArrayLike) -> Node:
    """One item of each row: x (N, C) and ids (N,) give ``x[i, ids[i]]``, (N,).

    More leading axes work too: x (..., C) takes ids (...).

    Example:
        >>> rm.select_item(np.array([[1, 2], [3, 4]]), [1, 0]).as_ndarray()
        array([2., 3.], dtype=float32)
    """
    shape = shape_of(x)
    if not shape or shape[-1] == 0 or shape_of(ids) != shape[:-1]:
        raise ValueError(
            f"select_item: x is {shape} but ids is {shape_of(ids)}; give one id for each row of x"
        )
    checked = as_ids("select_item", ids, shape[-1])
    return reshape(GatherRows.apply(reshape(x, (-1, 1)), ids=checked, step=shape[-1]), shape[:-1])
