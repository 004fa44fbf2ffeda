"""The update rules. Each runs on NumPy arrays, on scalars under Numba, and on symbols for CUDA.

A rule maps a gradient, the state and its coefficients to the step and the new state. It holds no
literal number: under Numba that would turn float32 into float64.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.types import Array
from ..cpu.crew import Team, share

Values = tuple[Any, ...]
Rule = Callable[[Any, Values, Values], tuple[Any, Values]]
ALL_EXTRAS = (True, True, True, True)


def sgd(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    lr, momentum, of_velocity, of_gradient = coefficients
    push = lr * g
    v = momentum * state[0] + push
    return of_velocity * v + of_gradient * push, (v,)


def clamped_sgd(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    step, state = sgd(g, state, coefficients[:4])
    return np.minimum(np.maximum(step, coefficients[4]), coefficients[5]), state


def adagrad(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    lr, epsilon = coefficients
    r = state[0] + g * g
    return lr * g / (np.sqrt(r) + epsilon), (r,)


def rmsprop(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    lr, old, new, epsilon, momentum = coefficients
    r = old * state[0] + new * g * g
    v = momentum * state[1] + g / (np.sqrt(r) + epsilon)
    return lr * v, (r, v)


def adadelta(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    lr, old, new, epsilon = coefficients
    r = old * state[0] + new * g * g
    step = g * np.sqrt((state[1] + epsilon) / (r + epsilon))
    return lr * step, (r, old * state[1] + new * step * step)


def adam(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    rate, epsilon, old_m, new_m, old_r, new_r = coefficients
    m = old_m * state[0] + new_m * g
    r = old_r * state[1] + new_r * g * g
    return rate * m / (np.sqrt(r) + epsilon), (m, r)


def adamax(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    rate, epsilon, old_m, new_m, old_u = coefficients
    m = old_m * state[0] + new_m * g
    u = np.maximum(old_u * state[1], np.abs(g))
    return rate * m / (u + epsilon), (m, u)


def pull(g: Array, state: Values, coefficients: Values) -> tuple[Array, Values]:
    return -coefficients[0] * g, ()


def descend(
    rule: Rule, w: Any, g: Any, state: Values, coefficients: Values, extras: Values, used: Values
) -> tuple[Array, Values]:
    """A rule with clipping and weight decay round it. ``used`` spares NumPy the idle parts."""
    factor, limit, coupled_decay, decoupled_decay = extras
    if used[0]:
        g = factor * g
    if used[1]:
        g = np.minimum(np.maximum(g, -limit), limit)
    if used[2]:
        g = g + coupled_decay * w
    step, state = rule(g, state, coefficients)
    if used[3]:
        step = step + decoupled_decay * w
    return step, state


def loop(rule: Rule, slots: int, used: Values) -> Callable[..., None]:
    """The update of flat arrays, for Numba, whose disk cache notices changes to this file only."""

    def no_slot(team: Team, w: Array, g: Array, coefficients: Values, extras: Values) -> None:
        for i in share(team, w.size):
            w[i] -= descend(rule, w[i], g[i], (), coefficients, extras, used)[0]

    def one_slot(
        team: Team, w: Array, g: Array, a: Array, coefficients: Values, extras: Values
    ) -> None:
        for i in share(team, w.size):
            step, state = descend(rule, w[i], g[i], (a[i],), coefficients, extras, used)
            w[i] -= step
            a[i] = state[0]

    def two_slots(
        team: Team, w: Array, g: Array, a: Array, b: Array, coefficients: Values, extras: Values
    ) -> None:
        for i in share(team, w.size):
            step, state = descend(rule, w[i], g[i], (a[i], b[i]), coefficients, extras, used)
            w[i] -= step
            a[i], b[i] = state

    return (no_slot, one_slot, two_slots)[slots]


CALLED_BY_LOOPS = (descend, sgd, clamped_sgd, adagrad, rmsprop, adadelta, adam, adamax, pull)


def clip_factor(norm: Any, threshold: Any) -> Any:
    """What brings a norm down to the threshold."""
    return np.where(norm > threshold, threshold / np.maximum(norm, threshold), 1.0)


def next_scale(
    finite: Any, scale: Any, streak: Any, skipped: Any, growth: Any, backoff: Any, interval: Any
) -> Values:
    """The loss scale, the run of good steps and the number of skipped ones, after a step."""
    grows = streak + 1 >= interval
    # The limits keep the scale and its inverse well inside float32.
    grown = np.where(grows, np.minimum(scale * growth, 2.0**60), scale)
    return (
        np.where(finite, grown, np.maximum(scale * backoff, 2.0**-24)),
        np.where(finite, np.where(grows, 0.0, streak + 1), 0.0),
        np.where(finite, skipped, skipped + 1),
    )
