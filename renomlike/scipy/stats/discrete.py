"""Distributions of one whole number. They are flat in that number, which gets no gradient."""

import functools
import math

import numpy as np

from ...base.types import Array
from ...core import Node, constant
from ...ops.external import scipy_module
from ...ops.math.masks import truth
from ...ops.operands import inexact
from .._plain import where
from .distribution import (
    BEYOND,
    Distribution,
    Formula,
    below,
    binder,
    complete,
    is_chance,
    nan_unless,
)

sp = scipy_module("special")
_LARGEST = 60  # An exponent whose power and its slopes are finite in float32.


def _discrete(
    name: str, shapes: str, support: Formula, valid: Formula, **formulas: Formula
) -> Distribution:
    """From ``formula(k, *shapes)`` for k within ``support(*shapes)``, which has both its ends."""
    bind = binder(name, ["k", *shapes.split()], loc=0)

    def evaluate(method: str, *args: object, **kwargs: object) -> Array:
        given, *parameters, loc = map(inexact, bind(*args, **kwargs))
        given = given - loc
        k = np.floor(constant(given) if isinstance(given, Node) else given)
        low, high = support(*parameters)
        if method.endswith("pmf"):
            under, over = below(k, low) | below(k, given), below(high, k)
        else:
            under, over = below(k, low), truth(np.less_equal, high, k)
        y = formulas[method](where(under | over, low, k), *parameters)
        first, last = BEYOND[method]
        return nan_unless(valid(*parameters), where(under, first, where(over, last, y)))

    return Distribution(name, **{m: functools.partial(evaluate, m) for m in complete(formulas)})


def _log_choose(n: Array, k: Array) -> Array:
    return -np.log1p(n) - sp.betaln(n - k + 1, k + 1)


def _log_poisson(k: Array, mu: Array, power: Array) -> Array:
    return sp.xlogy(power, mu) - mu - sp.gammaln(k + 1)


def _poisson(k: Array, mu: Array) -> Array:
    never = truth(np.equal, mu, 0)  # As in `_trials`, a power of 0 is taken apart for its slope.
    return np.exp(_log_poisson(k, mu, where(never, 0, k))) * where(never, mu, 1) ** k


def _trials(terms: Formula) -> dict[str, Formula]:
    """From ``terms(k, *counts)``: the logarithm of the ways, the successes and the failures."""

    def logarithm(p: Array, ways: Array, successes: Array, failures: Array) -> Array:
        return ways + sp.xlogy(successes, p) + sp.xlog1py(failures, -p)

    def mass(p: Array, ways: Array, successes: Array, failures: Array) -> Array:
        # A power of 0 has a slope, which would be 0 times infinity by way of its logarithm.
        never, always = truth(np.equal, p, 0), truth(np.equal, p, 1)
        powers = where(never, p, 1) ** successes * where(always, 1 - p, 1) ** failures
        rest = logarithm(p, ways, where(never, 0, successes), where(always, 0, failures))
        return np.exp(np.minimum(rest, _LARGEST)) * powers

    return {
        "logpmf": lambda *args: logarithm(args[-1], *terms(*args[:-1])),
        "pmf": lambda *args: mass(args[-1], *terms(*args[:-1])),
    }


DISTRIBUTIONS = [
    _discrete(
        "poisson",
        "mu",
        lambda mu: (0, math.inf),
        lambda mu: ~below(mu, 0),
        logpmf=lambda k, mu: _log_poisson(k, mu, k),
        pmf=_poisson,
        cdf=lambda k, mu: sp.gammaincc(k + 1, mu),
        sf=lambda k, mu: sp.gammainc(k + 1, mu),
    ),
    _discrete(
        "bernoulli",
        "p",
        lambda p: (0, 1),
        is_chance,
        **_trials(lambda k: (0, k, 1 - k)),
        cdf=lambda k, p: 1 - p + 0 * k,
        sf=lambda k, p: p + 0 * k,
    ),
    _discrete(
        "binom",
        "n p",
        lambda n, p: (0, n),
        lambda n, p: ~below(n, 0) & is_chance(p),
        **_trials(lambda k, n: (_log_choose(n, k), k, n - k)),
        cdf=lambda k, n, p: sp.betainc(n - k, k + 1, 1 - p),
        sf=lambda k, n, p: sp.betainc(k + 1, n - k, p),
    ),
    _discrete(
        "nbinom",
        "n p",
        lambda n, p: (0, math.inf),
        lambda n, p: below(0, n) & below(0, p) & is_chance(p),
        **_trials(lambda k, n: (-np.log(n + k) - sp.betaln(n, k + 1), n, k)),
        cdf=lambda k, n, p: sp.betainc(n, k + 1, p),
        sf=lambda k, n, p: sp.betainc(k + 1, n, 1 - p),
    ),
    _discrete(
        "geom",
        "p",
        lambda p: (1, math.inf),
        lambda p: below(0, p) & is_chance(p),
        **_trials(lambda k: (0, 1, k - 1)),
        cdf=lambda k, p: -np.expm1(k * np.log1p(-p)),
        logsf=lambda k, p: k * np.log1p(-p),
    ),
    _discrete(
        "betabinom",
        "n a b",
        lambda n, a, b: (0, n),
        lambda n, a, b: ~below(n, 0) & below(0, a) & below(0, b),
        logpmf=lambda k, n, a, b: _log_choose(n, k) + sp.betaln(k + a, n - k + b) - sp.betaln(a, b),
    ),
]
