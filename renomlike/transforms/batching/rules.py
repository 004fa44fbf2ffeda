"""How each family of ops works on a batch.

A rule is called as the op is, with the `Level` and the op in front. It gives the result for all
the examples, along a new first axis that it may hide itself. It gives None where the call needs no
rule, and raises ``NotImplementedError`` to have the examples looped over. So is a function that has
to read the mapped values, such as ``np.unique``.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base import signatures, trees
from ...base.layout import Shape, hollow
from ...base.types import Array
from ...core import Node, Op, constant, dispatch
from ...cuda import runtime
from ...ops.array.index import AddSlices, Assign, Slice, Unslice
from ...ops.array.shape import BroadcastTo, Cast, Concatenate, Move, Reshape, Roll, Stack, Transpose
from ...ops.array.windows import Windows
from ...ops.linalg.matmul import Linear, MatMul, MatVec, RepeatedMatMul
from ...ops.math.arithmetic import Add, Multiply
from ...ops.math.convolve import Slide, longer_first
from ...ops.math.extremes import Extreme, Sort
from ...ops.math.masks import are_booleans, truth
from ...ops.math.reduce import Sum
from ...ops.math.running import Cumprod, Cumsum, LinearScan, Prod, RunningLogSum, RunningMax
from ...ops.nn.sampling import argmax
from ...ops.nn.softmax import Normalised, logsumexp
from ...ops.operands import operand, shape_of
from ...ops.pointwise import Pointwise
from .mapped import Level

Rule = Callable[..., Any]
_RULES: dict[Any, Rule] = {}
_ALL = slice(None)
_LONG_SLIDE = 1 << 15  # Products in one example, from which the host is quicker with one at a time.
_REDUCTIONS = """
    argmax argmin nanargmax nanargmin any all count_nonzero sum mean max min prod std var cumsum
    cumprod
"""
_ELEMENTWISE = np.isclose, np.isposinf, np.isneginf, np.isreal, np.iscomplex, np.i0
# With the axis that each takes by default.
_ALONG_AXES = {vars(np)[name]: None for name in _REDUCTIONS.split()} | {np.sort: -1, np.argsort: -1}
# These work on each element of their first argument apart.
_LOOKUPS = np.digitize, np.isin, np.interp, np.round, np.unravel_index


def batches(*ops: Any) -> Callable[[Rule], Rule]:
    """Enter the rule for some functions, or for some ops and their subclasses."""

    def enter(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return enter


def rule_for(op: Any) -> Rule:
    for kind in getattr(op, "__mro__", [op]):
        if kind in _RULES:
            return _RULES[kind]
    if not isinstance(op, type):
        return _by_its_parts
    return _on_stacks if hasattr(op, "_core_ndims") else looped


def _by_its_parts(level: Level, function: Callable, /, *args: object, **kwargs: object) -> None:
    """A function with no rule of its own is made of ops that have theirs."""


def run(op: Any, /, *inputs: Any, **options: object) -> Any:
    return (op.apply if isinstance(op, type) and issubclass(op, Op) else op)(*inputs, **options)


def looped(level: Level, op: Any, /, *inputs: Any, **options: object) -> Any:
    shown = [(x, level.show(x)) for x in trees.leaves((inputs, options))]
    results = []
    for i in range(level.size):
        example = [batch[i] if level.holds(x) else x for x, batch in shown]
        args, kwargs = trees.unflatten((inputs, options), example)
        result = run(op, *args, **kwargs)
        # A function among the arguments may have brought in mapped values that it closes over.
        own = [level.show(y)[i] if level.holds(y) else y for y in trees.leaves(result)]
        results.append(trees.unflatten(result, own))
    if len({trees.structure(result, np.shape) for result in results}) != 1:
        raise ValueError(
            f"vmap: the {level.size} examples do not give results of one shape; keep the shapes "
            "fixed, and choose between values with np.where"
        )
    columns = zip(*map(trees.leaves, results), strict=True)
    return trees.unflatten(results[0], map(np.stack, columns))


def _ndim(inputs: Any) -> int:
    return max([0 if type(x) is float else len(shape_of(x)) for x in inputs])


def _is_plain(inputs: Any) -> bool:
    """Whether there is no Node, as when all that is mapped are integers or booleans."""
    return not any(isinstance(x, Node) for x in inputs)


@batches(Pointwise)
def _elementwise(level: Level, op: type[Op], *inputs: Any, **options: Any) -> Any:
    ndim = _ndim(inputs)
    shown = [level.show(x, ndim) for x in inputs]
    if op in (Add, Multiply) and all(map(are_booleans, shown)):  # On the GPU those are Nodes.
        return (np.add if op is Add else np.multiply)(*shown)
    return op.apply(*shown, **options)


@batches(truth)
def _truth(level: Level, _: object, test: np.ufunc, *inputs: Any) -> Any:
    ndim = _ndim(inputs)
    return truth(test, *[level.show(x, ndim) for x in inputs])


@batches(constant)
def _constant(level: Level, _: object, value: object) -> Any:
    return constant(level.show(operand(value)))


@batches(dispatch.call_plain)
def _plain(level: Level, _: object, name: str, function: Callable, args: Any, kwargs: Any) -> Any:
    """The NumPy calls that give plain values."""
    if function in dispatch.SHAPE_ONLY or function in (np.zeros_like, np.ones_like, np.empty_like):
        return None
    out = (signatures.by_name(function, args) | kwargs if args[2:] else kwargs).get("out")
    if out is not None or dispatch.writes(name, function):
        raise TypeError(
            f"vmap: {name} would write the values of all the examples into one array; write "
            "`a = a + x` for `a += x`, and use np.where or rm.index_set"
        )
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    is_choice = function in (np.where, np.clip) and len(args) == 3
    has_settings = function in _ELEMENTWISE and all(map(np.isscalar, kwargs.values()))
    if has_settings or (not kwargs and (is_elementwise or is_choice)):
        ndim = _ndim(args)
        return function(*[level.show(x, ndim) for x in args], **kwargs)
    if function in _LOOKUPS and _maps_only_the_first(level, args, kwargs):
        return function(*map(level.show, args), **kwargs)
    rule = _reduction if function in _ALONG_AXES else _RULES.get(function)
    if rule is None:
        raise NotImplementedError
    return rule(level, function, *args, **kwargs)


def _maps_only_the_first(level: Level, args: tuple, kwargs: dict[str, Any]) -> bool:
    others = trees.leaves((args[1:], kwargs))
    return any(map(level.holds, args[:1])) and not any(map(level.holds, others))


@batches(np.astype)
def _astype(level: Level, _: object, x: Array, dtype: Any, **options: object) -> Any:
    return level.show(x).astype(dtype)


@batches(np.argmax, np.argmin, np.argsort, argmax)
def _reduction(level: Level, function: Callable, /, *args: Any, **options: Any) -> Any:
    """A function with an axis that gives plain values."""
    if len(args) > 2 or "where" in options or not _maps_only_the_first(level, args, options):
        raise NotImplementedError
    x, axis = args[0], args[1] if args[1:] else options.pop("axis", _ALONG_AXES.get(function))
    if axis is not None and x.ndim:
        return function(level.show(x), axis=_shifted(axis), **options)
    if axis is not None:
        raise NotImplementedError
    y = function(level.show(x).reshape(level.size, x.size), axis=1, **options)
    return y.reshape(level.size, *[1] * x.ndim) if options.get("keepdims") else y


@batches(np.partition, np.argpartition)
def _partition(
    level: Level, function: Callable, a: Array, kth: Any, axis: int | None = -1, **options: object
) -> Any:
    if level.holds(kth) or axis is None:
        raise NotImplementedError
    return function(level.show(a), kth, _shifted(axis), **options)


def _shifted(axes: int | Shape) -> Any:
    return tuple(map(_shifted, axes)) if isinstance(axes, tuple) else axes + (axes >= 0)


@batches(Sum, Extreme, Sort, Cumsum, Cumprod, Prod, Normalised, logsumexp, Cast, Stack)
@batches(RunningMax, RunningLogSum, LinearScan, Windows)
@batches(Roll, Reshape, Transpose, BroadcastTo, Concatenate, Slice, Unslice, AddSlices, Assign)
def _along_axes(level: Level, op: Any, *inputs: Any, **options: Any) -> Any:
    """The ops whose options only have to make room for one more axis."""
    x = inputs[0]
    if op is Reshape and -1 in options["shape"]:  # An empty batch cannot tell what -1 stands for.
        options = {"shape": Reshape.forward(np, hollow(x.shape), **options).shape}
    shown: list[Any] = [each if each is None else level.stack(each) for each in inputs]
    if op is BroadcastTo:
        shown = [level.show(x, len(options["shape"]))]
    for name, given in options.items():
        if name in ("axis", "axes"):
            options[name] = (0, *_shifted(given)) if op is Transpose else _shifted(given)
        elif name in ("shape", "shifts", "index"):
            options[name] = ({"shape": level.size, "shifts": 0, "index": _ALL}[name], *given)
        elif name == "places":
            options[name] = tuple([(_ALL, *place) for place in given])
    if isinstance(shown[0], Node) or not _is_plain(shown):
        return op.apply(*shown, **options)
    if op is Reshape:
        return shown[0].reshape(options["shape"])
    if issubclass(op, (Move, BroadcastTo, Concatenate, Stack)):
        return op.forward(np, *shown, **options)  # The op would make floats of them.
    return op.apply(*shown, **options)


def _on_stacks(level: Level, op: Any, *inputs: Any, **options: object) -> Any:
    """The ops that work on the last axes, and broadcast those before them."""
    cores = dict(enumerate(op._core_ndims))
    extra = max(len(shape_of(x)) - cores[i] for i, x in enumerate(inputs))
    return op.apply(*[level.show(x, extra + cores[i]) for i, x in enumerate(inputs)], **options)


@batches(Slide)
def _slide(level: Level, _: object, a: Array, v: Array, full: bool, method: str) -> Any:
    """A loop over the taps or over the results, if either are fewer than the examples."""
    a, v = longer_first(a, v) if full else (a, v)
    taps = v.shape
    shape = tuple(n + m - 1 if full else n - m + 1 for n, m in zip(a.shape, taps, strict=True))
    is_long = v.size * math.prod(shape) > _LONG_SLIDE and not runtime.active
    if is_long or min(v.size, math.prod(shape)) >= level.size:
        raise NotImplementedError
    a, v = level.show(a), level.show(v)

    def part(corner: Shape, sizes: Shape) -> tuple:
        return ..., *map(slice, corner, map(operator.add, corner, sizes))

    def term(tap: Shape) -> Array:
        weight = v[part(tap, (1,) * len(tap))]
        if not full:
            return a[part(tap, shape)] * weight
        # With zeros round a instead, a weight that is NaN would reach every result.
        margins = [(m - 1 - k, k) for m, k in zip(taps, tap, strict=True)]
        return np.pad(a * weight, [(0, 0), *margins])

    if math.prod(shape) >= math.prod(taps):
        return functools.reduce(np.add, map(term, np.ndindex(taps)))
    axes = tuple(range(-len(taps), 0))
    sums = [np.sum(a[part(place, taps)] * v, axes) for place in np.ndindex(shape)]
    return np.stack(sums, -1).reshape(level.size, *shape)


@batches(MatMul)
def _matmul(level: Level, _: object, a: Array, b: Array) -> Any:
    ndim = _ndim((a, b))
    return level.show(a, ndim) @ level.show(b, ndim)


@batches(MatVec)
def _matvec(level: Level, _: object, a: Array, v: Array) -> Any:
    a, v = operand(a), operand(v)
    if a.ndim == 1 and level.holds(v) and not level.holds(a):
        a, v = v, a
    if not (level.holds(v) or _is_plain((level.show(a), v))):
        return MatVec.apply(level.show(a), v)
    if a.ndim == 1 and a.dtype == v.dtype and a.dtype.char in "fd":
        return Sum.apply(level.show(a) * level.show(v), axes=(1,), keepdims=False)
    if a.ndim == 2 and not level.holds(a):
        return _linear(level, Linear, v, a.T, None)
    return _linear(level, Linear, a, v.reshape(len(v), 1), None)[..., 0]


@batches(Linear)
def _linear(level: Level, _: object, x: Array, w: Array, b: Array | None) -> Any:
    if not (level.holds(w) or level.holds(b) or _is_plain((level.show(x), w, b))):
        return Linear.apply(level.show(x), w, b)
    rows, (*lead, width) = level.show(operand(x)), shape_of(x)
    if len(lead) != 1:
        rows = rows.reshape(*[level.size] * level.holds(x), math.prod(lead), width)
    # Under `grad` each example has its own copy of what is shared, but one product serves all.
    repeats = level.holds(x) and level.holds(w) and not (level.varies(x) and level.varies(w))
    if not (repeats and level.size):
        y = rows @ level.show(w)
    elif level.varies(w):
        y = RepeatedMatMul.apply(level.show(w).mT, rows.mT).mT
    else:
        y = RepeatedMatMul.apply(rows, level.show(w))
    if b is not None:
        y = y + level.show(operand(b).reshape(1, -1))
    return y if len(lead) == 1 else y.reshape(level.size, *lead, y.shape[-1])
