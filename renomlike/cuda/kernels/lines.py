"""Sizing the launches of the kernels that are built on ``lines.cuh``."""

import functools
import math
from typing import NamedTuple

from ...base.layout import Order, Shape
from .. import runtime
from ..runtime import compiler

_LEAST_THREADS, _MOST_THREADS = 128, 512
_RESIDENT = 1024  # Threads that keep a multiprocessor busy.
_MOST_ACROSS = 16
_TRIPS_PER_SHARE = 4


class Lines(NamedTuple):
    """An array, walked in ``order``, as ``total`` lines of ``length`` elements ``inner`` apart."""

    order: Order
    total: int
    length: int
    inner: int

    @property
    def columns(self) -> int:
        """The row length for a `Source`."""
        return self.inner if self.inner > 1 else self.length


@functools.lru_cache(maxsize=4096)
def along(shape: Shape, order: Order, axes: Shape) -> Lines:
    """The lines over these axes. The order stays if they are neighbours in it."""
    places = sorted(map(order.index, axes))
    if not places or places[-1] - places[0] >= len(places):
        order = tuple(sorted(order, key=axes.__contains__))
        places = [len(order) - 1]
    inner = math.prod(shape[axis] for axis in order[places[-1] + 1 :])
    length = math.prod(shape[axis] for axis in axes)
    return Lines(order, math.prod(shape) // length, length, inner)


class Launch(NamedTuple):
    """``grid`` is (blocks, shares of a line), and ``arguments`` are the ``LINE_PARAMETERS``."""

    grid: Shape
    block: Shape
    arguments: Shape
    macros: str


@functools.lru_cache(maxsize=4096)
def plan(lines: Lines, lanes: int, macros: str, shared: bool = True) -> Launch:
    """The launch. ``shared`` lets several blocks work on one line, if there are few lines."""
    _, count, length, inner = lines
    apart, wanted = inner > 1, _RESIDENT * runtime.multiprocessors()
    walkers, packs = (count // lanes, length) if apart else (count, length // lanes)
    trips = compiler.blocks(packs, min(16 // lanes, 8))
    across = min(compiler.ceil_power(walkers), _MOST_ACROSS) if apart else 1
    team = min(compiler.ceil_power(trips), _MOST_THREADS // across)
    if apart:  # Joining costs as much again for each lane, so teams only fill the device.
        team = min(team, compiler.ceil_power(compiler.blocks(wanted, walkers)))
    shares = min(wanted // (walkers * team), trips // (team * _TRIPS_PER_SHARE)) if shared else 1
    threads = max(across * team, _LEAST_THREADS)
    return Launch(
        (compiler.blocks(walkers * team, threads), max(shares, 1)),
        (threads,),
        (count, length, inner, across.bit_length() - 1, team.bit_length() - 1),
        macros + compiler.define(APART=int(apart)),
    )
