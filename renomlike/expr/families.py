"""Planning once for all graphs that differ only in their sizes, as batches of sentences do."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from .graph import NUMBER
from .sizes import SMALL, Tape

T = TypeVar("T")

_PRICE = 4  # Plans for each tape, which takes as long as two of them.
_MOST_TAPES = 24


class _Object(NamedTuple):
    kind: type
    names: tuple[str, ...]
    values: tuple


class _Family:
    """The graphs of one outline.

    Attributes:
        tapes: The last used first.
        credit: How many plans have not yet paid for a tape.
        first: The numbers of the first graph.
        free: Which of them have differed since.
    """

    def __init__(self, *key: object) -> None:
        self.tapes: list[Tape] = []
        self.credit = 0
        self.first: list[int] = []
        self.free: set[int] = set()

    def plan(self, function: Callable[[list[Any]], T], numbers: list[int]) -> T | None:
        """The function's result, if there is a tape for it or one is due."""
        self.credit += 1
        for tape in self.tapes:
            if (found := tape(numbers)) is not None:
                self.tapes = [tape, *(other for other in self.tapes if other is not tape)]
                return found
        self.first = self.first or numbers
        self.free |= {k for k, n in enumerate(numbers) if n != self.first[k]}
        if self.credit <= _PRICE:
            return None
        tape = Tape(function, numbers, self.free)
        self.credit -= _PRICE
        self.tapes = [tape, *self.tapes[: _MOST_TAPES - 1]]
        return tape(numbers)


def _blanked(x: Any, numbers: list[int]) -> Any:
    if type(x) is int and not -SMALL <= x <= SMALL:
        numbers.append(x)
        return ...
    if type(x) is tuple:
        return tuple([_blanked(each, numbers) for each in x])
    if x is NUMBER or not (sized := getattr(x, "sized", None)):
        return x
    own = vars(x)
    values = [_blanked(value, numbers) if name in sized else value for name, value in own.items()]
    return _Object(type(x), tuple(own), tuple(values))


@functools.lru_cache(maxsize=4096)
def _outline(value: Any) -> tuple[Any, list[int]]:
    """A layout, an operation or a shape with ``...`` for its large numbers, and those numbers."""
    numbers: list[int] = []
    return _blanked(value, numbers), numbers


def _filled(outline: Any, numbers: Iterator[Any]) -> Any:
    if outline is ...:
        return next(numbers)
    if type(outline) is _Object:
        made: Any = object.__new__(outline.kind)
        vars(made).update(zip(outline.names, _filled(outline.values, numbers), strict=True))
        return made
    return tuple([_filled(x, numbers) for x in outline]) if type(outline) is tuple else outline


def for_any_sizes(plan: Callable[..., T], sized: int) -> Callable[..., T]:
    """The same function of some terms, but quick for an outline that has come in several sizes.

    So many of its arguments after the terms may hold sizes too.
    """
    family_of = functools.lru_cache(maxsize=2048)(_Family)

    def planned(terms: tuple, *others: Any) -> T:
        outlines: list[Any] = []
        numbers: list[int] = []
        for term in *terms, *others[:sized]:
            if len(outlines) < len(terms) and type(term) is tuple:
                (op, own), (shape, lengths) = _outline(term[0]), _outline(term[2])
                outlines.append((op, term[1], shape, *term[3:]))
                numbers += own + lengths
            else:
                outline, own = _outline(term)
                outlines.append(outline)
                numbers += own
        places: dict[int, int] = {}
        pattern = tuple([places.setdefault(n, len(places)) for n in numbers])

        def on(sizes: list[Any]) -> T:
            filled = _filled(tuple(outlines), map(sizes.__getitem__, pattern))
            return plan(filled[: len(terms)], *filled[len(terms) :], *others[sized:])

        found = family_of(tuple(outlines), pattern, *others[sized:]).plan(on, list(places))
        return plan(terms, *others) if found is None else found

    return planned
