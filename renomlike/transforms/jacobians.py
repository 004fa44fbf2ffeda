"""Whole matrices of derivatives."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base import trees
from ..base.dtypes import is_inexact, real_of
from ..base.types import Array
from ..core import Node, modes, to_value
from ..core.node import as_constant
from ..cuda import arrays, runtime
from ..ops.array.index import Unslice
from .batching.vmap import mapping
from .derivatives import Argnums, Function, check_holomorphic, chosen, transposed
from .pullback import Pullback
from .values import Outcome, beneath, require_function, transformed

# How many elements a gradient may have while several rows go through the graph at once. On the
# host they should stay in the cache.
_MOST_ELEMENTS = {False: 1 << 18, True: 1 << 26}
_FEW = 5  # Rows that the host takes sooner one by one, as it then needs no Nodes.


def _unit_vectors(like: Sequence[Array], first: int, count: int) -> list[Node | None]:
    """``count`` rows of the identity over all the arrays' elements, cut to the arrays' shapes."""
    starts = itertools.accumulate((y.size for y in like), initial=0)
    return [_diagonal(y, first - start, count) for y, start in zip(like, starts, strict=False)]


def _diagonal(y: Array, offset: int, count: int) -> Node | None:
    """``np.eye(count, y.size, offset)`` with each row like y, or None if that is all zeros."""
    row, column = max(-offset, 0), max(offset, 0)
    length, start, step = min(count - row, y.size - column), row * y.size + column, y.size + 1
    if length <= 0:
        return None
    ones = np.broadcast_to(as_constant(arrays.one(y.dtype, runtime.active)), (length,))
    index = (slice(start, start + length * step, step),)
    return Unslice.apply(ones, index=index, shape=(count * y.size,)).reshape(count, *y.shape)


def _rows(call: Pullback, outputs: Sequence[Array]) -> list[Any]:
    """For each input of the call, its gradients from each element of the outputs, stacked."""
    total, step = sum(y.size for y in outputs), call.rows_at_once(_MOST_ELEMENTS[runtime.active])
    if total <= _FEW and not (runtime.active or call.nested):
        step = 1
    blocks: list[list[Any]] = []
    one_by_one = step == 1 and total > 0
    for first in range(0, max(total, 1), step):
        count = min(step, total - first)
        units = _unit_vectors(outputs, first, count)
        if one_by_one:
            blocks.append(call([unit if unit is None else unit[0] for unit in units]))
            continue
        with mapping(count) as level:
            found = call([unit if unit is None else level.hide(unit) for unit in units])
            blocks.append([level.stack(dx) for dx in found])
    if one_by_one:
        return list(map(np.stack, zip(*blocks, strict=True)))
    return [np.concatenate(parts) if parts[1:] else parts[0] for parts in zip(*blocks, strict=True)]


def _cut(rows: Array, like: Sequence[Array]) -> list[Array]:
    """The rows that belong to each array, with its shape in place of their first axis."""
    edges = itertools.pairwise(itertools.accumulate((x.size for x in like), initial=0))
    return [
        (rows[start:stop] if like[1:] else rows).reshape(x.shape + rows.shape[1:])
        for x, (start, stop) in zip(like, edges, strict=True)
    ]


def _by_columns(
    call: Pullback, inputs: list[Array], outputs: list[Array], holomorphic: bool
) -> bool:
    check_holomorphic(call, holomorphic)
    for y in outputs:
        if not is_inexact(y.dtype):
            raise TypeError(
                f"{call.name}: a result has the type {y.dtype}, which has no derivative; return it "
                "as an extra, with has_aux=True"
            )
    takes, gives = (any(x.dtype != real_of(x.dtype) for x in each) for each in (inputs, outputs))
    if takes and gives and not holomorphic:
        raise TypeError(
            f"{call.name}: both arguments and results are complex; pass holomorphic=True if the "
            "function is, or return the real and imaginary parts"
        )
    if takes != gives:
        return gives
    fewer = sum(x.size for x in inputs) < sum(y.size for y in outputs)
    return fewer and call.takes_nodes()


def _has_nan(nodes: list[Node]) -> bool:
    return any(np.isnan(to_value(beneath(x))).any() for x in nodes)


def _columns(call: Pullback, inputs: list[Array], outputs: list[Array]) -> list[Any] | None:
    """`_rows` of the transpose, or None if they hold a NaN that the call's own rows do not.

    A tangent of 0 makes NaN of an infinite slope, which a gradient leaves behind at a `maximum`.
    """
    columns = _rows(transposed(call), inputs)
    can_turn = runtime.local.watch is None and all(y.dtype.kind != "c" for y in outputs)
    if can_turn and _has_nan(columns) and not _has_nan(call([np.ones(y.shape) for y in outputs])):
        return None
    return columns


def _matrix(call: Pullback, holomorphic: bool) -> Any:
    """Nested as the outputs are, and within that as the inputs are."""
    inputs, outputs = (trees.leaves(each, np.ndarray) for each in (call.inputs, call.outputs))
    with modes.using(recording=call.nested):
        by_columns = _by_columns(call, inputs, outputs, holomorphic)
        if by_columns and (found := _columns(call, inputs, outputs)) is not None:
            blocks = [
                [
                    np.moveaxis(block, range(x.ndim), range(-x.ndim, 0))
                    for block, x in zip(_cut(columns, inputs), inputs, strict=True)
                ]
                for columns in found
            ]
        else:
            cuts = [_cut(rows, outputs) for rows in _rows(call, outputs)]
            blocks = [[cut[i] for cut in cuts] for i in range(len(outputs))]
    by_output = [trees.unflatten(call.inputs, each, Node)[0] for each in blocks]
    return trees.unflatten(call.outputs, by_output, np.ndarray)


def _jacobian(
    name: str, fun: Function, argnums: Argnums, has_aux: bool, holomorphic: bool
) -> Function:
    require_function(name, fun)

    def run(args: tuple, kwargs: dict[str, Any]) -> Outcome:
        call = Pullback(name, *chosen(name, fun, argnums, args, kwargs), has_aux)
        matrix, aux, y = call.results((_matrix(call, holomorphic), call.aux, call.outputs))
        return call.outcome((matrix, aux) if has_aux else matrix, y)

    return transformed(name, fun, run)


def jacobian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """The function that gives all the derivatives of a function's results. See `grad`.

    For a result of shape ``m`` and an argument of shape ``n`` they have the shape ``m + n``. It
    goes by rows or by columns, whichever are fewer.

    Example:
        >>> rm.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
        array([[4., 0.],
               [3., 2.]])
    """
    return _jacobian("jacobian", fun, argnums, has_aux, holomorphic)


def hessian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """The function that gives all the second derivatives: the `jacobian` of the `jacobian`.

    Example:
        >>> rm.hessian(lambda x: x[0] ** 2 * x[1])(np.array([2.0, 3.0]))
        array([[6., 4.],
               [4., 0.]])
    """
    settings = argnums, has_aux, holomorphic
    return _jacobian("hessian", _jacobian("hessian", fun, *settings), *settings)
