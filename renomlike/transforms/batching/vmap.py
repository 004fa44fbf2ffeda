"""The transform, and the interceptor that sends each op to its batching rule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ...base import trees
from ...core import Node, modes
from ...core.inputs import gather_lists
from ...core.interception import Interceptor, Run, intercepting
from ...core.record import clock
from ...layers.model import Model
from ..values import (
    Outcome,
    as_array,
    as_results,
    has_history,
    precision_for,
    require_function,
    transformed,
)
from . import indexing, layers
from .mapped import OF_TYPES, Level, Mapped, MappedRead
from .rules import looped, rule_for

__all__ = ["indexing", "layers", "vmap"]  # The first two enter their rules.

_SINGLE = np.ndarray, float, int, type(None)  # Most arguments, which need no search.
_PLAIN_TABLE = "vmap: if mapped integers index a plain array here, write rm.constant(table)[ids]"


class _Batcher(Interceptor):
    def __init__(self, level: Level) -> None:
        self.level = level

    def call(self, function: Any, args: tuple, kwargs: dict[str, object], run: Run) -> Any:
        level, is_mine, varying = self.level, False, False
        for x in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(x, _SINGLE) and not isinstance(x, Mapped):
                continue
            for each in (x,) if isinstance(x, Mapped) else trees.leaves(x, Mapped):
                if level in each._levels:
                    is_mine, varying = True, varying or level in each._varying
        if not is_mine:
            return run()
        if function in OF_TYPES:  # They would go by the memory.
            args, kwargs = trees.map_leaves(lambda x: np.empty(0, x.dtype), (args, kwargs), Node)
            return function(*args, **kwargs)
        try:
            batch = rule_for(function)(level, function, *args, **kwargs)
            if batch is None:
                return run()
        except (NotImplementedError, MappedRead):
            batch = looped(level, function, *args, **kwargs)
        if level.holds(batch):
            return batch
        varying = varying or function in layers.RANDOM
        if isinstance(batch, Node):
            return level.hide(batch, varying)
        return trees.map_leaves(lambda each: level.hide(as_array("vmap", each), varying), batch)

    def forward(self, op: Any, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        for x in inputs:
            if not isinstance(x, _SINGLE) and trees.leaves(x, Mapped):
                return self.call(op, gather_lists(inputs), options, run)
        return self.call(op, inputs, options, run)


def active_levels() -> list[Level]:
    """The calls of `vmap` that this thread is inside, outermost first."""
    return [each.level for each in modes.current.interceptors if isinstance(each, _Batcher)]


@contextmanager
def mapping(size: int) -> Iterator[Level]:
    level = Level(size)
    with intercepting(_Batcher(level)):
        yield level


def _axes(what: str, axes: Any, tree: object) -> list[Any]:
    found = trees.along(f"vmap: {what}", axes, tree)
    if not all(isinstance(axis, int | np.integer | None) for axis in found):
        raise TypeError(f"vmap: {what} is {axes!r}; give ints or None, nested as the values are")
    return found


def _batch_first(x: Any, axis: int) -> Any:
    if isinstance(x, Model):
        raise TypeError("vmap: a Model has no axis to map over; give it None in in_axes")
    x = as_array("vmap", x)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"vmap: an argument of shape {x.shape} has no axis {axis} to map over; give it None "
            "in in_axes if all the examples share it, or pass np.array(list) for a list of them"
        )
    return np.moveaxis(x, axis, 0) if axis % x.ndim else x


def _placed(level: Level, y: Any, axis: int | None) -> Any:
    if y is None or (axis is None and not level.holds(y)):
        return y
    if axis is None and level.varies(y):
        raise ValueError("vmap: out_axes is None for a result that is mapped; give it an axis")
    batch = level.stack(as_array("vmap", y))
    if axis is None:
        return batch[0]
    return np.moveaxis(batch, 0, normalize_axis_index(axis, batch.ndim, "vmap")) if axis else batch


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Callable[..., Any]:
    """Turn a function of one example into a function of a batch, which runs it once.

    Args:
        fun: The function. It may not branch on a mapped value; use ``np.where``.
        in_axes: The axis to map over, or None for an argument that all the examples share. One
            value serves all the arguments; a tuple has one for each, and may be nested as they
            are. Keyword arguments are mapped over axis 0.
        out_axes: Where that axis goes in the results, nested likewise.
        axis_size: The number of examples, if no argument is mapped.

    Example:
        >>> rm.vmap(lambda x, w: np.sum(x * w), (0, None))(np.eye(2), np.array([3.0, 4.0]))
        array([3., 4.])
    """
    require_function("vmap", fun)

    def run(arguments: Any) -> Outcome:
        start, given = next(clock), trees.leaves(arguments)
        axes = _axes("in_axes", in_axes, arguments[0]) + _axes("in_axes", 0, arguments[1])
        batches = {
            i: _batch_first(x, axis)
            for i, (x, axis) in enumerate(zip(given, axes, strict=True))
            if axis is not None and x is not None
        }
        sizes = {n for n in (*map(len, batches.values()), axis_size) if n is not None}
        if len(sizes) != 1:
            raise ValueError(
                f"vmap: the mapped axes have the lengths {[len(x) for x in batches.values()]}; "
                "map at least one argument, all over axes of one length, or correct in_axes"
            )
        precision = precision_for([*batches.values()])
        with modes.using(strict=True, precision=precision), mapping(sizes.pop()) as level:
            examples = [level.hide(batches[i]) if i in batches else x for i, x in enumerate(given)]
            args, kwargs = trees.unflatten(arguments, examples)
            try:
                y = fun(*args, **kwargs)
            except (IndexError, TypeError) as error:  # Those of ``table[ids]`` and of ``np.take``.
                error.add_note(_PLAIN_TABLE)
                raise
            is_constant = bool(batches) and not any(map(level.holds, trees.leaves(y)))
            pairs = zip(trees.leaves(y), _axes("out_axes", out_axes, y), strict=True)
            y = trees.unflatten(y, [_placed(level, *pair) for pair in pairs])
        y = as_results(y, has_history(y, start))
        return Outcome(y, y, is_constant)

    return transformed("vmap", fun, lambda *arguments: run(arguments))
