"""Turning an op's arguments into raw values on the active device."""

from typing import Any

import numpy as np

from .. import config
from ..base import trees
from ..base.dtypes import promote, refuse_matrix
from ..base.types import Array
from ..cuda import arrays
from . import modes
from .node import Node, constant
from .storage import DetachedArray


def common_dtype(inputs: tuple) -> np.dtype:
    """The type that holds all the Nodes. Plain values have no say, so they promote nothing."""
    dtype = None
    for value in inputs:
        if isinstance(value, Node) and (own := value._memory.dtype) is not dtype:
            dtype = own if dtype is None else promote(dtype, own)
    return np.dtype(modes.current.precision or config.precision) if dtype is None else dtype


def plain_value(name: str, value: object, dtype: np.dtype, on_gpu: bool) -> Array:
    """A raw float array from anything but a Node. On the host it may share the value's memory."""
    if isinstance(value, DetachedArray) and modes.current.recording:
        raise TypeError(
            f"{name}: an argument of shape {value.shape} came from a Node by a call that drops "
            "history, such as np.array(x, subok=True), np.vectorize or np.c_ of mixed types; pass "
            "the Node itself, use rm.vmap, np.column_stack or np.hstack, or leave with "
            "x.as_ndarray()"
        )
    if modes.current.strict:
        refuse_matrix(name, value)
    return arrays.convert(name, value, dtype, on_gpu)


def holds_nodes(value: object) -> bool:
    """Whether this is a sequence with a Node in it, at any depth."""
    return isinstance(value, trees.SEQUENCES) and bool(trees.leaves(value, Node))


def gather_lists(inputs: Any) -> tuple:
    """The inputs with each list of Nodes stacked, so that ``rm.sum([a, b])`` differentiates."""
    return tuple(
        np.stack([x if isinstance(x, Node) else constant(x) for x in gather_lists(value)])
        if holds_nodes(value)
        else value
        for value in inputs
    )
