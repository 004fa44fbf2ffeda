"""Picking by id: rows of an embedding table, or one item of each row."""

from typing import Any, Self

from numpy.typing import ArrayLike

from ...base.types import Array
from ...core import Node
from ...core.interception import interceptable
from ..array.gather import Gather
from ..ids import as_ids
from ..operands import shape_of


class lookup(Gather):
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
        ids = cls._ids(options["ids"], shape[0])
        how = {"ids": ids.reshape(1, -1, 1), "view": (1, *shape), "shape": (*ids.shape, shape[1])}
        return super()._apply(inputs, how)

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
    checked = as_ids("select_item", ids, shape[-1]).reshape(-1, 1, 1)
    return Gather.apply(x, ids=checked, view=(len(checked), shape[-1], 1), shape=shape[:-1])
