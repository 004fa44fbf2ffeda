"""Index arithmetic: sums of whole multiples of loop variables and of their digits.

The lengths are known numbers, so bounds can be worked out, and taking an index apart and putting it
together again, as reshaping does, mostly cancels.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..base.layout import Order, Shape
from .sizes import gcd


class Var(NamedTuple):
    """A whole number from ``low`` to ``high``, both included, that is known by its name."""

    name: str
    high: int
    low: int = 0


class Digit(NamedTuple):
    """``base // unit % count``, where ``base`` is never negative."""

    base: "Index"
    unit: int
    count: int  # type: ignore[assignment]


Atom = Var | Digit


class Index:
    """``offset`` plus each atom times its factor, which lies from ``low`` to ``high``."""

    __slots__ = ("_hash", "high", "low", "offset", "terms", "variables")

    def __init__(self, terms: dict[Atom, int], offset: int = 0) -> None:
        self.terms, self.offset = terms, offset
        self.variables: set[Var] = set()
        low = high = offset
        code = hash(offset)
        for atom, factor in terms.items():
            if isinstance(atom, Var):
                least, most = factor * atom.low, factor * atom.high
                self.variables.add(atom)
            else:
                least, most = 0, factor * (atom.count - 1)
                self.variables |= atom.base.variables
            low += least if factor > 0 else most
            high += most if factor > 0 else least
            code ^= hash((atom, factor))
        self.low, self.high, self._hash = low, high, code

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is Index and self.offset == other.offset and self.terms == other.terms

    def scaled(self, factor: int, offset: int = 0) -> "Index":
        """``factor * self + offset``."""
        return self if factor == 1 and not offset else combine([(self, factor)], offset)

    def within(self, count: int) -> bool:
        """Whether it is sure to lie in ``range(count)``."""
        return self.low >= 0 and self.high < count

    def misses(self, count: int) -> bool:
        """Whether it is sure not to."""
        return self.high < 0 or self.low >= count


Position = tuple[Index, ...]
"""An index for each axis of an array."""

ZERO = Index({})


@functools.lru_cache(maxsize=4096)
def variable(name: str, count: int) -> Index:
    """A number in ``range(count)``."""
    return Index({Var(name, count - 1): 1}) if count > 1 else ZERO


def literal(number: int) -> Index:
    """A number that is part of a kernel's structure, as the steps of an unrolled loop are."""
    return Index({Var(str(number), number, number): 1}) if number else ZERO


def combine(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    """``offset`` plus each index times its factor."""
    terms: dict[Atom, int] = {}
    for index, factor in parts:
        offset += factor * index.offset
        for atom, own in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * own
    return Index({atom: factor for atom, factor in terms.items() if factor}, offset)


def variables(indices: Iterable[Index]) -> set[Var]:
    """The variables that the indices depend on."""
    return set().union(*[index.variables for index in indices])


def lanes_in(position: Iterable[Index]) -> int:
    """The range of the variable ``"lane"``, which one thread takes whole; 0 if it is not here."""
    return max([var.high + 1 for var in variables(position) if var.name == "lane"], default=0)


def is_number(index: Index) -> bool:
    return index.low == index.high


def is_fixed(index: Index) -> bool:
    """Whether it is the same in every thread, and so known when a kernel is compiled."""
    return all(var.name == "lane" or var.low == var.high for var in index.variables)


@functools.lru_cache(maxsize=4096)
def split(index: Index, unit: int) -> tuple[Index, Index] | None:
    """``divmod(index, unit)``, if the terms that are no multiples of ``unit`` never carry."""
    carry, offset = divmod(index.offset, unit)
    rest = Index({atom: n for atom, n in index.terms.items() if n % unit}, offset)
    if not rest.within(unit):
        return None
    return Index({atom: n // unit for atom, n in index.terms.items() if not n % unit}, carry), rest


@functools.lru_cache(maxsize=4096)
def digit(base: Index, unit: int, count: int) -> Index:
    """``base // unit % count`` in its simplest form. ``base`` must not be negative."""
    count, span = min(count, base.high // unit + 1), unit * count
    if count == 1 or not base.terms:
        return Index({}, base.offset // unit % count)
    if unit == 1 and base.high < count:
        return base
    (atom, factor), *others = base.terms.items()
    if isinstance(atom, Digit) and factor == 1 and not others and not base.offset:
        if atom.count % span == 0:
            return digit(atom.base, atom.unit * unit, count)
        if atom.count % unit == 0 and atom.count <= span:
            return digit(atom.base, atom.unit * unit, atom.count // unit)
    for step in sorted({gcd(span, factor) for factor in base.terms.values()}, reverse=True):
        step = gcd(step, unit) if step % unit else step
        if step > 1 and (parts := split(base, step)):
            high, low = parts
            if step <= unit:
                return digit(high, unit // step, count)
            below = digit(low, unit, step // unit)
            return combine([(digit(high, 1, span // step), step // unit), (below, 1)])
    return Index({Digit(base, unit, count): 1})


def wrapped(index: Index, count: int) -> Index:
    """The same modulo ``count``, and never negative."""
    return index if index.low >= 0 else index.scaled(1, -(index.low // count) * count)


@functools.lru_cache(maxsize=4096)
def ravel(position: Position, strides: Shape, offset: int = 0) -> Index:
    """Where a position lies in memory. Neighbouring digits of one number are joined again."""
    index = combine(zip(position, strides, strict=True), offset)
    while pair := _neighbours(index):
        low, high = pair
        factor, joined = index.terms[low], digit(low.base, low.unit, low.count * high.count)
        apart = Index({low: 1, high: low.count})
        index = combine([(index, 1), (apart, -factor), (joined, factor)])
    return index


def _neighbours(index: Index) -> tuple[Digit, Digit] | None:
    digits = [atom for atom in index.terms if isinstance(atom, Digit)]
    for low in digits:
        for high in digits:
            adjacent = high.unit == low.unit * low.count and high.base == low.base
            if adjacent and index.terms[high] == index.terms[low] * low.count:
                return low, high
    return None


def unravel(flat: Index, shape: Shape, axes: Order, into: Sequence[Index] = ()) -> Position:
    """The position number ``flat`` among ``axes``, slowest first. Other axes are as in ``into``."""
    position, unit = list(into) or [ZERO] * len(shape), 1
    for axis in reversed(axes):
        if shape[axis] > 1:
            position[axis] = digit(flat, unit, shape[axis])
            unit *= shape[axis]
        else:
            position[axis] = ZERO
    return tuple(position)
