"""A whole distribution from the formulas of its standard form: loc 0 and scale 1."""

import functools
import math
from typing import Any

import numpy as np

from ...base.types import Array
from ...ops.external import scipy_module
from ...ops.math.masks import truth
from ...ops.operands import inexact
from .._plain import where
from .distribution import (
    BEYOND,
    Distribution,
    Formula,
    all_of,
    below,
    binder,
    complete,
    is_chance,
    nan_unless,
)

sp = scipy_module("special")
_INVERSES = {"ppf": (0, 1), "isf": (1, 0)}  # With the chance at each end of the support.


def _past(test: np.ufunc, offset: Array, end: float, scale: Array, or_at: Array | bool) -> Array:
    """Whether each offset lies beyond an end of the support, or on it where ``or_at`` holds."""
    if math.isinf(end):
        return truth(np.equal, offset, end)
    edge = end * scale
    return truth(test, offset, edge) | (truth(np.equal, offset, edge) & or_at)


def continuous(
    name: str,
    shapes: str = "",
    support: tuple[float, float] = (-math.inf, math.inf),
    vanishes: Formula = lambda *shapes: (False, False),
    signed: bool = False,
    entropy: Formula | None = None,
    **formulas: Any,
) -> Distribution:
    """A distribution from ``formula(z, *shapes)`` for z in the support.

    Args:
        name: SciPy's.
        shapes: The names of the parameters before ``loc`` and ``scale``.
        support: Its ends.
        vanishes: Whether the density is 0 at each end, given the shapes.
        signed: Whether the shapes may be negative.
        entropy: From the shapes, if there are any.
        **formulas: By the name of the method.
    """
    low, high = support
    formulas.setdefault("pdf", lambda *args: np.exp(formulas["logpdf"](*args)))

    def quantile(method: str, q: Array, parameters: list[Array], loc: Array, scale: Array) -> Array:
        under, over = (
            truth(np.equal, q, edge) if math.isinf(end) else np.False_
            for edge, end in zip(_INVERSES[method], support, strict=True)
        )
        y = loc + scale * formulas[method](where(under | over, 0.5, q), *parameters)
        return where(under, low, where(over, high, y))

    def log_density(z: Array, parameters: list[Array], scale: Array) -> Array:
        y = formulas["logpdf"](z, *parameters) - np.log(scale)
        # Such shapes can move the ends, beyond which the scale gets no gradient either.
        return where(truth(np.equal, y, -math.inf), -math.inf, y) if signed else y

    def evaluate(method: str, bind: Formula, *args: object, **kwargs: object) -> Array:
        x, *parameters, loc, scale = map(inexact, bind(*args, **kwargs))
        valid = all_of(below(0, each) for each in (scale, *(() if signed else parameters)))
        if method in _INVERSES:
            return nan_unless(valid & is_chance(x), quantile(method, x, parameters, loc, scale))
        if method == "logpdf" and low == -math.inf:
            return nan_unless(valid, log_density((x - loc) / scale, parameters, scale))
        # The formulas never see what is outside, where 0 times their slopes would be NaN.
        offset = x - loc
        at_low, at_high = vanishes(*parameters) if method.endswith("pdf") else (True, True)
        under = _past(np.less, offset, low, scale, at_low)
        over = _past(np.greater, offset, high, scale, at_high)
        z = where(under | over, max(low, 0) + 0.5, where(under | over, 0, offset) / scale)
        if method == "logpdf":
            y = log_density(z, parameters, scale)
        else:
            y = formulas[method](z, *parameters)
            y = y / scale if method == "pdf" else y
        first, last = BEYOND[method]
        return nan_unless(valid, where(under, first, where(over, last, y)))

    bind_parameters = binder(name, shapes.split(), loc=0.0, scale=1.0)

    def moved_entropy(*args: object, **kwargs: object) -> Array:
        *parameters, loc, scale = map(inexact, bind_parameters(*args, **kwargs))
        spread, theirs = np.broadcast_arrays(scale, loc)[0], getattr(scipy_module("stats"), name)
        standard = entropy(*parameters) if entropy else float(theirs.entropy())
        valid = all_of(below(0, each) for each in (spread, *parameters))
        return nan_unless(valid, standard + np.log(spread))

    methods: dict[str, Formula] = {"entropy": moved_entropy} if entropy or not shapes else {}
    for method in complete(formulas):
        point = "q" if method in _INVERSES else "x"
        bind = binder(name, [point, *shapes.split()], loc=0.0, scale=1.0)
        methods[method] = functools.partial(evaluate, method, bind)
    if "ppf" in methods:
        methods["median"] = functools.partial(methods["ppf"], 0.5)
        methods["interval"] = lambda confidence, *args, **kwargs: tuple(
            methods[inverse]((1 - inexact(confidence)) / 2, *args, **kwargs)
            for inverse in _INVERSES
        )
    return Distribution(name, **methods)


def mirrored(ppf: Formula, **formulas: Formula) -> dict[str, Any]:
    """A distribution that is symmetric about 0, from its left tail."""
    right = {
        name.replace("cdf", "sf"): lambda z, *shapes, left=left: left(-z, *shapes)
        for name, left in formulas.items()
    }
    return formulas | right | {"ppf": ppf, "isf": lambda *args: -ppf(*args)}


def by_hazard(total: Formula, inverse: Formula) -> dict[str, Any]:
    """The tails of a distribution whose survival function is ``exp(-total(z, *shapes))``."""
    return {
        "logsf": lambda *args: -total(*args),
        "cdf": lambda *args: -np.expm1(-total(*args)),
        "ppf": lambda q, *shapes: inverse(-np.log1p(-q), *shapes),
        "isf": lambda q, *shapes: inverse(-np.log(q), *shapes),
    }


def stretched(sign: int, **formulas: Formula) -> dict[str, Any]:
    """The family of ``expm1(sign * c * w) / (sign * c)``, from the formulas for w."""

    def evaluate(method: str, z: Array, c: Array) -> Array:
        outside = truth(np.less_equal, sign * c * z, -1)
        stretch = np.log1p(sign * c * (inside := where(outside, 0.5 * z / (1 + abs(c * z)), z)))
        y = formulas[method](inside / sp.exprel(stretch))  # Smooth at c = 0.
        beyond = np.where(below(z, 0), *BEYOND[method])
        return where(outside, beyond, y - stretch if method == "logpdf" else y)

    return {method: functools.partial(evaluate, method) for method in complete(formulas)}
