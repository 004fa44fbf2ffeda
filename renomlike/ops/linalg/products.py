"""Einstein sums and the other products of arrays. Each comes down to matrix products."""

import functools
import itertools
import math
import string
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter, matmul, methodcaller, mul
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from ...base.layout import Shape
from ...base.types import Array
from ...core import Node
from ...core.dispatch import implements
from ...core.inputs import common_dtype
from ...cuda.gpuvalue import plain_type
from ..array.shape import axis_moved
from ..math.complex import conj
from ..operands import operand

_LETTERS = string.ascii_uppercase + string.ascii_lowercase

Lengths = dict[Any, int]
Recipe = Callable[[Sequence[Array]], Any]
"""How an array is made from the operands. It depends only on their shapes, so it is kept."""


class _Term(NamedTuple):
    """An array with a label for each axis: a letter, or a number for an axis under ``...``."""

    make: Recipe
    labels: list[Any]

    def then(self, step: Callable[[Array], Array], labels: list[Any]) -> "_Term":
        return _Term(lambda operands: step(self.make(operands)), labels)

    def arranged(self, lengths: Lengths, *groups: list[Any]) -> Recipe:
        """The array with one axis for each group of labels."""
        term, labels = self, [label for group in groups for label in group]
        if labels != self.labels:
            term = self.then(methodcaller("transpose", [*map(self.labels.index, labels)]), labels)
        if any(len(group) != 1 for group in groups):
            shape = tuple(math.prod(lengths[label] for label in group) for group in groups)
            term = term.then(methodcaller("reshape", shape), labels)
        return term.make

    def only(self, wanted: set[Any]) -> "_Term":
        """Summed over every other label."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        labels = [label for label in self.labels if label in wanted]
        return self.then(methodcaller("sum", axes), labels) if axes else self


def _operand_term(position: int, labels: list[Any], shape: Shape, lengths: Lengths) -> _Term:
    """Without repeated labels, and without axes that only broadcast."""
    term, own = _Term(itemgetter(position), labels), dict(zip(labels, shape, strict=True))
    for label in (Counter(labels) - Counter(own.keys())).elements():
        pair = [axis for axis, each in enumerate(term.labels) if each == label][:2]
        rest = [each for axis, each in enumerate(term.labels) if axis not in pair]
        term = term.then(methodcaller("diagonal", 0, *pair), [*rest, label])
    kept = [label for label in term.labels if own[label] == lengths[label]]
    reshape = methodcaller("reshape", [lengths[label] for label in kept])
    return term if kept == term.labels else term.then(reshape, kept)


def _multiply(a: _Term, b: _Term, wanted: set[Any], lengths: Lengths) -> _Term:
    a, b = a.only(wanted | {*b.labels}), b.only(wanted | {*a.labels})
    stack = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    lead = [[label] for label in stack]  # Merging them could take a copy, in the wrong order.
    down = [rows] if stack else [[label] for label in rows]  # One matrix takes rows of any shape.
    left, right = (
        a.arranged(lengths, *lead, *down, inner),
        b.arranged(lengths, *lead, inner, columns),
    )
    combine, labels = matmul if inner else mul, stack + rows + columns
    term = _Term(lambda operands: combine(left(operands), right(operands)), labels)
    if len(columns) == 1 and len(down) == len(rows) and (inner or rows):
        return term
    return term.then(methodcaller("reshape", [lengths[label] for label in labels]), labels)


def _as_in_output(a: _Term, b: _Term, output: list) -> tuple[_Term, _Term]:
    """The factors in the order that leaves the output's last axis last in their product."""
    owners = [x in a.labels for x in output if (x in a.labels) != (x in b.labels)]
    return (b, a) if not all(owners) and owners[-1] else (a, b)


def _contraction(name: str, words: list[list], shapes: Sequence[Shape], output: list) -> Recipe:
    lengths: Lengths = {}
    for labels, shape in zip(words, shapes, strict=True):
        for label, n in zip(labels, shape, strict=True):
            if n != shape[labels.index(label)] or (n != 1 and lengths.get(label, 1) not in (1, n)):
                raise ValueError(
                    f"{name}: the shapes {list(shapes)} give different lengths to axis {label!r}; "
                    "transpose or reshape an operand"
                )
            lengths[label] = lengths.get(label, 1) if n == 1 else n
    terms = [_operand_term(k, words[k], shape, lengths) for k, shape in enumerate(shapes)]

    def needed_after(pair: tuple[int, int]) -> set[Any]:
        return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in pair))

    def cost_of(pair: tuple[int, int]) -> tuple[bool, int]:
        """The smallest product goes first. An outer one waits, as it makes the next ones dear."""
        first, second = (set(terms[k].labels) for k in pair)
        size = math.prod(lengths[label] for label in (first | second) & needed_after(pair))
        return bool(first and second) and first.isdisjoint(second), size

    while len(terms) > 1:
        i, j = min(itertools.combinations(range(len(terms)), 2), key=cost_of)
        a, b = _as_in_output(terms[i], terms[j], output)
        terms[i] = _multiply(a, b, needed_after((i, j)), lengths)
        del terms[j]
    return terms[0].only(set(output)).arranged(lengths, *([label] for label in output))


def _labels(subscripts: str, extra: int) -> list[Any]:
    head, dots, tail = subscripts.partition("...")
    return [*head, *(range(-extra, 0) if dots else ()), *tail]


@functools.lru_cache(maxsize=1024)
def _einsum(subscripts: str, *shapes: Shape) -> Recipe:
    np.einsum(subscripts, *(np.zeros((1,) * len(shape)) for shape in shapes))  # Checks the syntax.
    inputs, arrow, output = subscripts.partition("->")
    words = inputs.split(",")
    extras = [len(x) - len(w.replace("...", "")) for x, w in zip(shapes, words, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    labels = list(map(_labels, words, extras))
    return _contraction("einsum", labels, shapes, _labels(output, max(extras)))


@implements(np.einsum)
def einsum(*operands: Any, optimize: Any = False, order: str = "K", casting: str = "safe") -> Node:
    if isinstance(operands[0], str):
        subscripts, given = operands[0].replace(" ", ""), operands[1:]
    else:  # Each array is followed by a list of numbers, and the output's list may come last.
        count = len(operands) // 2
        lists, given = operands[1::2] + operands[2 * count :], operands[: 2 * count : 2]
        words = ["".join("..." if n is ... else _LETTERS[n] for n in each) for each in lists]
        subscripts = "->".join([",".join(words[:count]), *words[count:]])
    arrays = list(map(operand, given))
    whole = [k for k, array in enumerate(arrays) if plain_type(array).kind in "iub"]
    if 1 < len(whole) < len(arrays):  # With each other they would wrap round, or give truth values.
        dtype = common_dtype(tuple(arrays))
        arrays = [array.astype(dtype) if k in whole else array for k, array in enumerate(arrays)]
    return _einsum(subscripts, *[array.shape for array in arrays])(arrays)


@functools.lru_cache(maxsize=1024)
def _tensordot(a: Shape, b: Shape, left: Shape, right: Shape) -> Recipe:
    if [a[axis] for axis in left] != [b[axis] for axis in right]:
        raise ValueError(
            f"tensordot: axes {left} of {a} differ in length from axes {right} of {b}; "
            "pair axes of equal length"
        )
    shared = dict(zip(right, left, strict=True))
    first = list(range(len(a)))
    second = [shared.get(axis, len(a) + axis) for axis in range(len(b))]
    output = [label for label in first + second if label not in left]
    return _contraction("tensordot", [first, second], (a, b), output)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Node:
    a, b = operand(a), operand(b)
    pair: Any = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = (normalize_axis_tuple(pair[i], x.ndim, "tensordot") for i, x in enumerate((a, b)))
    return _tensordot(a.shape, b.shape, left, right)((a, b))


@implements(np.inner)
def inner(a: ArrayLike, b: ArrayLike) -> Node:
    a, b = operand(a), operand(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer)
def outer(a: ArrayLike, b: ArrayLike) -> Array:
    column, row = operand(a), operand(b)
    return column.reshape(column.size, 1) * (row if row.ndim == 1 else np.ravel(row))


@implements(np.linalg.outer)
def _outer_of_vectors(x1: ArrayLike, x2: ArrayLike) -> Array:
    return outer(x1, x2) if np.ndim(x1) == np.ndim(x2) == 1 else NotImplemented


@implements(np.vdot)
def vdot(a: ArrayLike, b: ArrayLike) -> Array:
    return vecdot(np.ravel(operand(a)), np.ravel(operand(b)))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1, keepdims: bool = False) -> Array:
    a, b = (axis_moved(operand(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"vecdot: {np.shape(x1)} and {np.shape(x2)} differ along axis {axis}; give vectors of "
            "equal length"
        )
    y = np.sum(conj(a) * b, -1, keepdims=keepdims)
    return axis_moved(y, -1, axis) if keepdims else y


implements(np.linalg.matmul)(lambda x1, x2: np.matmul(x1, x2))
if hasattr(np, "matvec"):  # From NumPy 2.2.
    implements(np.matvec)(lambda a, v: np.matmul(a, operand(v)[..., None])[..., 0])
    implements(np.vecmat)(lambda v, a: np.matmul(conj(operand(v))[..., None, :], a)[..., 0, :])


@implements(np.kron)
def kron(a: ArrayLike, b: ArrayLike) -> Node:
    a, b = operand(a), operand(b)
    ndim = max(a.ndim, b.ndim)
    left, right = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([length for n in left for length in (n, 1)])
    b = b.reshape([length for n in right for length in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross)
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = axis_moved(operand(a), axisa, -1), axis_moved(operand(b), axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:  # Older NumPy takes 2 elements too.
        np.cross(np.zeros(a.shape[-1]), np.zeros(b.shape[-1]))
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a, b = (x if x.shape[-1] == 3 else np.insert(x, 2, 0, -1) for x in (a, b))
    turned = a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b
    return axis_moved(np.roll(turned, -1, -1), -1, axisc)


implements(np.linalg.cross)(lambda x1, x2, *, axis=-1: cross(x1, x2, axis=axis))
