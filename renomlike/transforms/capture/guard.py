"""Telling whether the Python state around a step is as it was."""

import operator
import pickle
import random
from collections.abc import Iterable
from functools import partial
from typing import Any

from ...base import trees
from ...core import Node, Variable
from ...core.record import Record
from ...cuda.gpuvalue import GPUValue
from .classes import PLAIN
from .places import GONE, Place, Summary
from .search import Search
from .tracing import Trace


def _same(a: Any, b: Any) -> bool:
    """Whether no step could tell these apart. 1 is not 1.0, 0.0 is not -0.0, and NaN is NaN."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, PLAIN) and (repr(a) == repr(b) if isinstance(a, float) else bool(a == b))


def _first_changed(watched: Iterable[Place | Summary]) -> str | None:
    for each in watched:
        if isinstance(each, Summary):
            if each.read() != each.value:
                return each.name
        elif not _same(each.get(), each.value):
            return each.name
    return None


def _is_result(value: object) -> bool:
    if isinstance(value, Node):
        return not isinstance(value, Variable) and value._device is not None
    return isinstance(value, GPUValue | Record)


def _describe(leaf: object) -> Any:
    return _is_result(leaf) or (type(leaf), leaf)


def _outline(value: object) -> Any:
    """The structure of what was computed on the device, alone or in containers; else None."""
    leaves = trees.leaves(value)
    if any(map(_is_result, leaves)) and all(_is_result(x) or isinstance(x, PLAIN) for x in leaves):
        return trees.structure(value, _describe)
    return None


def _outline_at(place: Place) -> Any:
    return _outline(place.get())


def _position(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return object()  # It has no state, so it is never known to be unused.
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)


class Guard:
    """The state that a step can reach, as it is now.

    Args:
        roots: The step and its arguments.
        trace: Of an earlier run.

    Attributes:
        unreadable: Something that the step can reach and the guard cannot read, if there is any.
    """

    def __init__(self, roots: Iterable[Any], trace: Trace) -> None:
        search = Search(roots, trace)
        self._idle, self._kept = search.idle, search.kept
        self.unreadable = next(iter(search.unreadable), None)
        self._positions = [(each, _position(each)) for each in search.generators]
        self._released: list[Place] = []
        self._found = search.summaries
        self._watch(search.places, search.summaries)

    def _watch(self, places: list[Place], summaries: list[Summary]) -> None:
        """Put them in columns, so that checking runs no Python for each one."""
        self._places, self._summaries = places, summaries
        self._place_columns = [p.read for p in places], [p.value for p in places]
        self._summary_columns = [s.read for s in summaries], [s.value for s in summaries]

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        reads, values = self._summary_columns
        if list(map(operator.call, reads)) != values:
            return _first_changed(self._summaries)
        reads, values = self._place_columns
        try:
            if all(map(operator.is_, map(operator.call, reads), values)):
                return None
        except GONE:
            pass
        if name := _first_changed(self._places):
            return name
        # Equal values took their places. Knowing those keeps the next check quick.
        self._watch([p._replace(value=p.get()) for p in self._places], self._summaries)
        return None

    def changed_besides(self, places: Iterable[Place]) -> str | None:
        """`changed`, the slow way, passing over some places."""
        passed = set(map(id, places))
        return _first_changed([p for p in self._places if id(p) not in passed] + self._summaries)

    def drew_numbers(self) -> bool:
        """Whether random numbers have been drawn on the host."""
        return any(_position(each) != position for each, position in self._positions)

    def missed_code(self, trace: Trace) -> bool:
        """Whether another run entered a function that the search had no reason to."""
        return any(map(trace.ran, self._idle))

    def stored(self) -> list[Place]:
        """The places that have been given values computed on the device."""
        return [p for p in self._places if p.get() is not p.value and _outline_at(p) is not None]

    def holding_results(self) -> list[Place]:
        """The places that hold values computed on the device."""
        return [place for place in self._places if _outline(place.value) is not None]

    def release(self, places: list[Place], keep_outline: bool) -> None:
        """Stop watching which results these places hold. Those that held none stay as they are."""
        held = [place for place in places if _outline(place.value) is not None]
        ids, self._released = set(map(id, held)), [place.emptied() for place in held]
        outlines = [
            Summary(place.name, partial(_outline_at, place.emptied()), _outline(place.value))
            for place in (held if keep_outline else ())
        ]
        self._watch([p for p in self._places if id(p) not in ids], self._summaries + outlines)

    def renew(self) -> None:
        """Undo `release`, and count random draws from now. It is quicker than a new search."""
        self._positions = [(each, _position(each)) for each, _ in self._positions]
        if self._released:
            places = [place._replace(value=place.get()) for place in self._released]
            self._released = []
            self._watch(self._places + places, self._found)
