"""Updating on the CPU. It offers the same functions as `device`."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..base.types import Array
from ..core import Node
from ..cpu import jit, threads
from ..cuda import arrays
from . import formulas
from .formulas import Values
from .state import State

if TYPE_CHECKING:
    from .rule_optimizer import RuleOptimizer
    from .scaler import LossScaler

_BLOCK = 32768  # Elements at a time, so that a rule's temporaries stay in the cache.
_FLUSH_EVERY = 32


@functools.cache
def _register_rules() -> None:
    for function in formulas.CALLED_BY_LOOPS:
        importlib.import_module("numba.extending").register_jitable(error_model="numpy")(function)


@functools.cache
def _compiled(rule: formulas.Rule, slots: int, extras: bool) -> Callable[..., None]:
    _register_rules()
    return threads.compiled(formulas.loop(rule, slots, (extras,) * len(formulas.ALL_EXTRAS)))


def _flat(value: Array, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(arrays.to_device(value, False), dtype).ravel()


def _numbers(
    opt: "RuleOptimizer", row: Values, state: State, factor: float
) -> tuple[Values, Values, Values]:
    """The last three arguments of `formulas.descend` for a state's next update."""
    extras = factor, *row[2:5]
    used = factor != 1, extras[1] < math.inf, extras[2] != 0, extras[3] != 0
    coefficients = opt._at_step(state.count + 1, *row[5:])
    return tuple(map(state.dtype.type, coefficients)), tuple(map(state.dtype.type, extras)), used


def _steps(
    rule: formulas.Rule, w: np.ndarray, g: np.ndarray, slots: np.ndarray, numbers: Values
) -> Iterator[tuple[slice, np.ndarray]]:
    """Advance the state block by block, and yield each block's step."""
    for start in range(0, w.size, _BLOCK):
        block = slice(start, start + _BLOCK)
        old = tuple([slots[row, block] for row in range(len(slots))])  # Iterating is slower.
        step, new = formulas.descend(rule, w[block], g[block], old, *numbers)
        for row, values in enumerate(new):
            old[row][...] = values
        yield block, step


def _count(state: State) -> None:
    state.count += 1
    if state.count % _FLUSH_EVERY == 0:
        # The average of a gradient that stays at zero sticks at a denormal, which is very slow.
        for values in state.host:
            for start in range(0, values.size, 4 * _BLOCK):
                block = values[start : start + 4 * _BLOCK]
                np.putmask(block, np.abs(block) < np.finfo(state.dtype).smallest_normal, 0)


def _scramble(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _round_stochastically(x: np.ndarray, dtype: np.dtype, count: int) -> np.ndarray:
    """The twin of ``rounded`` in ``optimizer.cu``."""
    nearest = x.astype(dtype)
    near, bits = nearest.astype(x.dtype), nearest.view(np.uint16)
    other = np.where(np.abs(x) > np.abs(near), bits + 1, bits - 1).view(dtype)
    seeds = _scramble(np.array([count], np.uint32)) + np.arange(x.size, dtype=np.uint32)
    noise = _scramble(_scramble(seeds) ^ x.view(np.uint32))
    with np.errstate(invalid="ignore"):
        chance = (x - near) / (other.astype(x.dtype) - near)
    return np.where(noise >> 8 < chance * 2**24, other, nearest)


def update(
    opt: "RuleOptimizer",
    nodes: Sequence[Any],
    gradients: Sequence[Array],
    summed: bool,
    scaler: "LossScaler | None",
) -> None:
    rows = opt._rows()
    states = [opt._states.state(node, opt._slots) for node in nodes]
    for state in states:
        state.on_host()
    flats = [_flat(g, state.dtype) for g, state in zip(gradients, states, strict=True)]
    factor, finite = 1.0, True
    if scaler is not None or rows[0][1] < math.inf:
        length = norm(opt, nodes, flats, 2.0)
        finite = scaler is None or scaler._adjust_on_host(length)
        if finite and length > rows[0][1]:
            factor = float(formulas.clip_factor(length, rows[0][1]))
    if finite:
        compiled = jit.available(sum(g.size for g in flats))
        known: dict[Any, Values] = {}
        for node, g, state in zip(nodes, flats, states, strict=True):
            key = opt._group_of(node), state.count, state.dtype
            if key not in known:
                known[key] = _numbers(opt, rows[key[0]], state, factor)
            _update_one(opt, node, g, state, known[key], compiled)
    if summed:
        for g in flats:
            g.fill(0)
    opt._advance()


def _update_one(
    opt: "RuleOptimizer", node: Node, g: np.ndarray, state: State, numbers: Values, compiled: bool
) -> None:
    stored = node._begin_host_write()
    w = _flat(stored, state.dtype)
    if compiled:
        _compiled(opt._rule, opt._slots, any(numbers[2]))(w.size, w, g, *state.host, *numbers[:2])
    else:
        for block, step in _steps(opt._rule, w, g, state.host, numbers):
            part = w[block]
            part -= step
    _count(state)
    if stored.itemsize == 2 and opt._stochastic_rounding:
        w = _round_stochastically(w, stored.dtype, state.count)
    if stored.dtype != state.dtype or not stored.flags.c_contiguous:
        stored[...] = w.reshape(stored.shape)
    node._end_host_write()


def step(opt: "RuleOptimizer", node: Node, gradient: Array) -> np.ndarray:
    row, state = opt._rows(due=True)[opt._group_of(node)], opt._states.state(node, opt._slots)
    slots = state.on_host()
    w, g = _flat(node._host_value(), state.dtype), _flat(gradient, state.dtype)
    result = np.empty_like(w)
    for block, values in _steps(opt._rule, w, g, slots, _numbers(opt, row, state, 1.0)):
        result[block] = values
    _count(state)
    return result.reshape(node.shape)


def accumulate(
    opt: "RuleOptimizer", nodes: Sequence[Node], gradients: Sequence[Array], share: float
) -> None:
    for node, gradient in zip(nodes, gradients, strict=True):
        total = opt._sums.state(node, 1).on_host()[0]
        with np.errstate(invalid="ignore"):  # A LossScaler expects infinities.
            total += share * _flat(gradient, total.dtype)


def norm(owner: object, nodes: Sequence[Node], gradients: Sequence[Array], order: float) -> float:
    values = [arrays.to_device(g, False).ravel("K") for g in gradients]
    if order == math.inf:
        return float(np.max([float(np.abs(g).max(initial=0)) for g in values], initial=0))
    with np.errstate(all="ignore"):
        if order == 2 and all([g.itemsize > 2 for g in values]):
            total = sum([float(g.dot(g)) for g in values])
            if 1e-25 < total < math.inf:  # Otherwise the squares may have left float32's range.
                return math.sqrt(total)
        powers = [np.sum(np.abs(g.astype(np.float64)) ** order) for g in values]
        return float(np.sum(powers) ** (1 / order))


def clip(gradients: Sequence[Array], norm: float, threshold: float) -> list[Array]:
    if not norm > threshold:
        return list(gradients)
    factor = float(formulas.clip_factor(norm, threshold))
    with np.errstate(invalid="ignore"):
        return [np.asarray(arrays.to_device(g, False) * factor, g.dtype) for g in gradients]
