"""Einstein sums and the other products of arrays. Each comes down to matrix products."""

import itertools
import math
import string
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from ...base.types import Array
from ...core import Node
from ...core.dispatch import implements
from ..math.complex import conj
from ..operands import operand

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Term(NamedTuple):
    """An array with a label for each axis: a letter, or a number for an axis under ``...``."""

    array: Any
    labels: list[Any]

    def arranged(self, *groups: list[Any]) -> Any:
        """The array with one axis for each group of labels."""
        array, lengths = self.array, dict(zip(self.labels, self.array.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group]
        if order != sorted(order):
            array = array.transpose(order)
        shape = tuple(math.prod(lengths[label] for label in group) for group in groups)
        return array if shape == array.shape else array.reshape(shape)

    def only(self, wanted: set[Any]) -> "_Term":
        """Summed over every other label."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in wanted)
        labels = [label for label in self.labels if label in wanted]
        return _Term(self.array.sum(axes) if axes else self.array, labels)


def _simplified(array: Any, labels: list[Any], lengths: dict[Any, int]) -> _Term:
    """Without repeated labels, and without axes that only broadcast."""
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            array = np.diagonal(array, 0, first, second)
            labels = [old for axis, old in enumerate(labels) if axis not in (first, second)]
            labels.append(label)
    kept = [label for label, n in zip(labels, array.shape, strict=True) if n == lengths[label]]
    return _Term(array if kept == labels else array.reshape([lengths[k] for k in kept]), kept)


def _multiply(a: _Term, b: _Term, wanted: set[Any], lengths: dict[Any, int]) -> _Term:
    a, b = a.only(wanted | {*b.labels}), b.only(wanted | {*a.labels})
    stack = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    lead = [[label] for label in stack]  # Merging them could take a copy, in the wrong order.
    left, right = a.arranged(*lead, rows, inner), b.arranged(*lead, inner, columns)
    labels = stack + rows + columns
    product = left @ right if inner else left * right
    return _Term(product.reshape([lengths[label] for label in labels]), labels)


def _contract(name: str, terms: list[_Term], output: list[Any]) -> Node:
    lengths: dict[Any, int] = {}
    for array, labels in terms:
        for label, n in zip(labels, array.shape, strict=True):
            own = array.shape[labels.index(label)]
            if n != own or (n != 1 and lengths.get(label, 1) not in (1, n)):
                raise ValueError(
                    f"{name}: the shapes {[term.array.shape for term in terms]} give different "
                    f"lengths to axis {label!r}; transpose or reshape an operand"
                )
            lengths[label] = lengths.get(label, 1) if n == 1 else n
    terms = [_simplified(*term, lengths) for term in terms]

    def needed_after(pair: tuple[int, int]) -> set[Any]:
        return set(output).union(*(term.labels for i, term in enumerate(terms) if i not in pair))

    def size_of(pair: tuple[int, int]) -> int:
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels} & needed_after(pair)
        return math.prod(lengths[label] for label in labels)

    while len(terms) > 1:  # The pair with the smallest product goes first.
        i, j = min(itertools.combinations(range(len(terms)), 2), key=size_of)
        terms[i] = _multiply(terms[i], terms[j], needed_after((i, j)), lengths)
        del terms[j]
    return terms[0].only(set(output)).arranged(*([label] for label in output))


def _labels(subscripts: str, extra: int) -> list[Any]:
    head, dots, tail = subscripts.partition("...")
    return [*head, *(range(-extra, 0) if dots else ()), *tail]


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
    np.einsum(subscripts, *(np.zeros((1,) * array.ndim) for array in arrays))  # Checks the syntax.
    inputs, arrow, output = subscripts.partition("->")
    words = inputs.split(",")
    extras = [a.ndim - len(w.replace("...", "")) for a, w in zip(arrays, words, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = list(map(_Term, arrays, map(_labels, words, extras)))
    return _contract("einsum", terms, _labels(output, max(extras)))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Node:
    a, b = operand(a), operand(b)
    pair: Any = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = (normalize_axis_tuple(pair[i], x.ndim, "tensordot") for i, x in enumerate((a, b)))
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ValueError(
            f"tensordot: axes {left} of {a.shape} differ in length from axes {right} of {b.shape}; "
            "pair axes of equal length"
        )
    shared = dict(zip(right, left, strict=True))
    first = list(range(a.ndim))
    second = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    output = [label for label in first + second if label not in left]
    return _contract("tensordot", [_Term(a, first), _Term(b, second)], output)


@implements(np.inner)
def inner(a: ArrayLike, b: ArrayLike) -> Node:
    a, b = operand(a), operand(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.outer)
def outer(a: ArrayLike, b: ArrayLike) -> Array:
    return np.ravel(operand(a))[:, None] * np.ravel(operand(b))


@implements(np.linalg.outer)
def _outer_of_vectors(x1: ArrayLike, x2: ArrayLike) -> Array:
    return outer(x1, x2) if np.ndim(x1) == np.ndim(x2) == 1 else NotImplemented


@implements(np.vdot)
def vdot(a: ArrayLike, b: ArrayLike) -> Node:
    return vecdot(np.ravel(operand(a)), np.ravel(operand(b)))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1, keepdims: bool = False) -> Node:
    a, b = (np.moveaxis(operand(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"vecdot: {np.shape(x1)} and {np.shape(x2)} differ along axis {axis}; give vectors of "
            "equal length"
        )
    y = np.sum(conj(a) * b, -1, keepdims=keepdims)
    return np.moveaxis(y, -1, axis) if keepdims else y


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
    a, b = np.moveaxis(operand(a), axisa, -1), np.moveaxis(operand(b), axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:  # Older NumPy takes 2 elements too.
        np.cross(np.zeros(a.shape[-1]), np.zeros(b.shape[-1]))
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a, b = (x if x.shape[-1] == 3 else np.insert(x, 2, 0, -1) for x in (a, b))
    turned = a * np.roll(b, -1, -1) - np.roll(a, -1, -1) * b
    return np.moveaxis(np.roll(turned, -1, -1), -1, axisc)


implements(np.linalg.cross)(lambda x1, x2, *, axis=-1: cross(x1, x2, axis=axis))
