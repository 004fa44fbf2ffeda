"""``np.pad`` in all its modes. As in NumPy, each axis is padded after the ones before it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array
from ...core import Node
from ...core.dispatch import implements
from ..operands import along, constant_like, is_whole, operand, shape_of
from .gather import take
from .index import Assign, Unslice

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
_OPTIONS = {
    **dict.fromkeys(("edge", "wrap", "empty")),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    "constant": "constant_values",
    "linear_ramp": "end_values",
}


def _margin(x: Array, axis: int, width: int, mode: str, option: Any) -> Array:
    """What goes before x along an axis."""
    if mode == "linear_ramp":
        return np.linspace(option, x[along(axis, 0)], width, endpoint=False, axis=axis)
    if mode in _STATISTICS:
        option = _STATISTICS[mode](x[along(axis, slice(option))], axis, keepdims=True)
    shape = *x.shape[:axis], width, *x.shape[axis + 1 :]
    return option if option.shape == shape else np.broadcast_to(option, shape)


def _odd_margin(x: Array, axis: int, width: int, mode: str, option: Any) -> Array:
    skipped = int(mode == "reflect" and x.shape[axis] > 1)
    mirrored, parts = slice(skipped, None), [x]
    while sum(part.shape[axis] for part in parts[1:]) < width:
        edge = parts[-1][along(axis, slice(1))]
        image = 2 * edge - np.flip(x[along(axis, mirrored)], axis)
        x = np.concatenate([image, edge], axis) if skipped else image
        parts.append(image)
    margin = np.concatenate([x[along(axis, slice(0))], *parts[:0:-1]], axis)
    return margin[along(axis, slice(margin.shape[axis] - width, None))]


def _with_copies(x: Array, axis: int, before: int, after: int, mode: Any) -> Array:
    """Padded with its own elements: by slices, which fuse, unless a margin is wider than x."""
    n, skipped = x.shape[axis], int(mode == "reflect")
    if max(before, after) > n - skipped:
        return take(x, np.pad(np.arange(n), (before, after), mode), axis)
    if mode == "wrap":
        margins = [x[along(axis, part)] for part in (slice(n - before, n), slice(after))]
    elif mode == "edge":
        edges = (x[along(axis, slice(1))], before), (x[along(axis, slice(n - 1, n))], after)
        margins = [_margin(x, axis, width, mode, edge) for edge, width in edges]
    else:
        parts = (skipped + before - 1 - n, before), (-1 - skipped, after)
        margins = [x[along(axis, slice(start, start - width, -1))] for start, width in parts]
    return np.concatenate([margins[0], x, margins[1]], axis)


@implements(np.pad)
def pad(
    array: Array, pad_width: ArrayLike | dict, mode: str = "constant", **options: object
) -> Array:
    if isinstance(pad_width, dict):
        by_axis = {range(array.ndim)[axis]: width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.asarray(pad_width)
    valid = mode in _OPTIONS and options.keys() <= {_OPTIONS[mode]}
    rounds = mode in ("mean", "median", "linear_ramp") and is_whole(array)
    if rounds or not valid or widths.dtype.kind not in "iu" or (widths < 0).any():
        return NotImplemented
    pairs = np.full((array.ndim, 2), widths).tolist()
    option = next(iter(options.values()), None)
    if mode in ("constant", "empty") and not shape_of(option):
        sizes = list(zip(pairs, array.shape, strict=True))
        index = tuple(slice(before, before + n) for (before, _), n in sizes)
        shape = tuple(sum(pair, n) for pair, n in sizes)
        if option is None:
            return Unslice.apply(array, index=index, shape=shape)
        fill = option if isinstance(option, Node) else constant_like("pad", array, option)
        return Assign.apply(np.broadcast_to(fill, shape), array, index=index)
    odd = mode in ("reflect", "symmetric") and option == "odd"
    copies = mode in ("edge", "wrap", "reflect", "symmetric") and not odd
    default = 0 if mode == "linear_ramp" else None
    given = np.broadcast_to(operand(default if option is None else option), (array.ndim, 2))
    for axis, (before, after) in enumerate(pairs):
        if copies and (before or after):
            array = _with_copies(array, axis, before, after, mode)
        elif before or after:
            margin = _odd_margin if odd else _margin
            first = margin(array, axis, before, mode, given[axis, 0])
            last = margin(np.flip(array, axis), axis, after, mode, given[axis, 1])
            array = np.concatenate([first, array, np.flip(last, axis)], axis)
    return array
