"""How each family of ops works on a batch.

A rule is called as the op is, with the `Level` and the op in front. It gives the result for all
the examples, along a new first axis. It gives None where the call needs no rule, and raises
``NotImplementedError`` to have the examples looped over. So is a function that has to read the
mapped values, such as ``np.unique``.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...base import signatures, trees
from ...base.layout import Shape
from ...base.types import Array
from ...core import Node, Op, constant, dispatch
from ...ops.array.index import AddSlices, Assign, Slice, Unslice
from ...ops.array.shape import BroadcastTo, Cast, Concatenate, Move, Reshape, Roll, Stack, Transpose
from ...ops.linalg.matmul import Linear, MatMul, RepeatedMatMul
from ...ops.math.arithmetic import Add, Multiply, Where
from ...ops.math.elementwise import Choice, Clip, Power
from ...ops.math.extremes import Extreme, Sort
from ...ops.math.masks import is_mask, truth
from ...ops.math.mirrored import BITWISE
from ...ops.math.reduce import Sum
from ...ops.math.rounding import Remainder, Steps
from ...ops.math.running import Cumprod, Cumsum, Prod, RunningMax
from ...ops.nn.softmax import Normalised, logsumexp
from ...ops.operands import operand, shape_of
from ...ops.pointwise import Pointwise
from .mapped import Level

Rule = Callable[..., Any]
_RULES: dict[Any, Rule] = {}
_ALL = slice(None)
_ALONG_AXES = {np.argmax, np.argmin, np.any, np.all, np.count_nonzero, np.argsort}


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
    return max(len(shape_of(x)) for x in inputs)


def _is_plain(inputs: Any) -> bool:
    """Whether there is no Node, as when all that is mapped are integers or booleans."""
    return not any(isinstance(x, Node) for x in inputs)


_IN_NUMPY: dict[type, Callable[..., Array]] = {Where: np.where, Clip: np.clip, Power: np.power}


@batches(Pointwise)
def _elementwise(level: Level, op: type[Op], *inputs: Any, **options: Any) -> Any:
    ndim = _ndim(inputs)
    shown = [level.show(x, ndim) for x in inputs]
    if _is_plain(shown) or (op in (Add, Multiply) and all(map(is_mask, shown))):
        for ufunc, ours in dispatch.DIFFERENTIABLE.items():
            if ours == op.apply and isinstance(ufunc, np.ufunc):
                return ufunc(*shown)
        if op in _IN_NUMPY:
            return _IN_NUMPY[op](*shown)
        if op in (Steps, Remainder, Choice):
            return options["rule"](*shown)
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
    out = (signatures.by_name(function, args) | kwargs).get("out")
    if out is not None or dispatch.writes(name, function):
        raise TypeError(
            f"vmap: {name} would write the values of all the examples into one array; write "
            "`a = a + x` for `a += x`, and use np.where or rm.index_set"
        )
    if isinstance(function, np.ufunc) and not kwargs:
        ndim = _ndim(args)
        shown = [level.show(x, ndim) for x in args]
        if function in BITWISE and not _is_plain(shown):
            return truth(function, *shown)  # On the GPU truth values are Nodes.
        return function(*shown)
    if function is np.astype:
        return level.show(args[0]).astype(args[1])
    if function not in _ALONG_AXES or len(args) > 2 or not level.holds(args[0]):
        raise NotImplementedError
    x, options = args[0], dict(kwargs)
    axis = args[1] if len(args) > 1 else options.pop("axis", -1 if function is np.argsort else None)
    if axis is not None:
        return function(level.show(x), axis=_shifted(axis), **options)
    if options:
        raise NotImplementedError
    return function(level.show(x).reshape(level.size, x.size), axis=1)


def _shifted(axes: int | Shape) -> Any:
    return tuple(map(_shifted, axes)) if isinstance(axes, tuple) else axes + (axes >= 0)


def _count(x: Array, axes: Shape, keepdims: bool, factor: float = 1) -> Array:
    total = x.sum(axes, keepdims=keepdims)
    return total if factor == 1 else total * factor


# Ops work in floats, but mapped integers and booleans must give what NumPy gives.
_OF_INTEGERS: dict[type, Callable[..., Array]] = {Sum: _count, Cumsum: np.cumsum}
_KEEPING_TYPES = Move, BroadcastTo, Concatenate, Stack, Sort, Extreme


@batches(np.prod, np.cumprod, np.convolve, np.correlate, np.diag, np.pad, np.round)
def _exact_for_integers(level: Level, _: object, /, *args: object, **kwargs: object) -> None:
    if all(x.dtype.kind in "iub" for x in trees.leaves((args, kwargs), Node)):
        raise NotImplementedError


@batches(Sum, Extreme, Sort, Cumsum, Cumprod, Prod, Normalised, logsumexp, Cast, Stack)
@batches(RunningMax)
@batches(Roll, Reshape, Transpose, BroadcastTo, Concatenate, Slice, Unslice, AddSlices, Assign)
def _along_axes(level: Level, op: Any, *inputs: Any, **options: Any) -> Any:
    """The ops whose options only have to make room for one more axis."""
    x = inputs[0]
    if op is Reshape and -1 in options["shape"]:  # An empty batch cannot tell what -1 stands for.
        options = {"shape": Reshape.forward(np, np.broadcast_to(0, x.shape), **options).shape}
    changes: dict[str, Callable[[Any], Any]] = {
        "axis": _shifted,
        "axes": (lambda axes: (0, *_shifted(axes))) if op is Transpose else _shifted,
        "shape": lambda shape: (level.size, *shape),
        "shifts": lambda shifts: (0, *shifts),
        "index": lambda index: (_ALL, *index),
        "places": lambda places: tuple((_ALL, *place) for place in places),
    }
    shown = [each if each is None else level.stack(each) for each in inputs]
    if op is BroadcastTo:
        shown = [level.show(x, len(options["shape"]))]
    options = {name: changes[name](v) if name in changes else v for name, v in options.items()}
    if _is_plain(shown) and op in _OF_INTEGERS:
        return _OF_INTEGERS[op](*shown, **options)
    if _is_plain(shown) and issubclass(op, _KEEPING_TYPES):
        return op.forward(np, *shown, **options)
    return op.apply(*shown, **options)


def _on_stacks(level: Level, op: Any, *inputs: Any, **options: object) -> Any:
    """The ops that work on the last axes, and broadcast those before them."""
    cores = dict(enumerate(op._core_ndims))
    extra = max(len(shape_of(x)) - cores[i] for i, x in enumerate(inputs))
    return op.apply(*[level.show(x, extra + cores[i]) for i, x in enumerate(inputs)], **options)


@batches(MatMul)
def _matmul(level: Level, _: object, a: Array, b: Array) -> Any:
    ndim = _ndim((a, b))
    return level.show(a, ndim) @ level.show(b, ndim)


@batches(Linear)
def _linear(level: Level, _: object, x: Array, w: Array, b: Array | None) -> Any:
    if not (level.holds(w) or level.holds(b) or _is_plain((level.show(x), w, b))):
        return Linear.apply(level.show(x), w, b)
    rows = level.show(operand(x).reshape(math.prod(shape_of(x)[:-1]), shape_of(x)[-1]))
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
    return y.reshape(level.size, *shape_of(x)[:-1], y.shape[-1])
