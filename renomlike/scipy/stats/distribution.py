"""What all distributions share: SciPy's way of calling them, and where they are defined."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.types import Array
from ...core.dispatch import call_plain, not_differentiable, to_values, would_lose_gradient
from ...ops.external import scipy_module
from ...ops.math.masks import truth
from .._plain import has_nodes, where

Formula = Callable[..., Any]

BEYOND = {
    **dict.fromkeys(("logpdf", "logpmf"), (-math.inf, -math.inf)),
    **dict.fromkeys(("pdf", "pmf"), (0.0, 0.0)),
    "cdf": (0.0, 1.0),
    "sf": (1.0, 0.0),
    "logcdf": (-math.inf, 0.0),
    "logsf": (0.0, -math.inf),
}
"""The value of each method below and above the support."""


class Distribution:
    """One of SciPy's distributions, with our own version of some methods.

    Attributes:
        name: Its name in ``scipy.stats``.
        methods: Ours by name. Each takes the arguments of SciPy's.
    """

    def __init__(self, name: str, **methods: Formula) -> None:
        self.name, self.methods = name, methods
        for logarithm in {"logpdf", "logpmf"} & methods.keys():
            methods.setdefault(logarithm.removeprefix("log"), _then(np.exp, methods[logarithm]))

    def __repr__(self) -> str:
        return f"renomlike.scipy.stats.{self.name}"

    def _in_scipy(self) -> Any:
        return getattr(scipy_module("stats"), self.name)

    def __call__(self, *args: object, **kwargs: object) -> "Frozen":
        return Frozen(self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        theirs = getattr(self._in_scipy(), name)

        def method(*args: object, **kwargs: object) -> Any:
            if name in self.methods and has_nodes(args, kwargs):
                return self.methods[name](*args, **kwargs)
            return call_plain(f"stats.{self.name}.{name}", theirs, args, kwargs)

        return method if callable(theirs) else theirs


class Frozen:
    """A distribution with its parameters."""

    def __init__(self, family: Distribution, args: tuple, kwargs: dict[str, object]) -> None:
        self._family, self._args, self._kwargs = family, args, kwargs

    @functools.cached_property
    def _theirs(self) -> Any:
        family = self._family._in_scipy()
        return family(*to_values(self._args), **to_values(self._kwargs))

    def _evaluate(self, name: str, *args: object, **kwargs: object) -> Any:
        if not has_nodes(args, kwargs, self._args, self._kwargs):
            return getattr(self._theirs, name)(*args, **kwargs)
        parameters = {key: value for key, value in self._kwargs.items() if key != "seed"}
        return self._family.methods[name](*args, *kwargs.values(), *self._args, **parameters)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        label = f"stats.{self._family.name}.{name}"
        if name in self._family.methods:
            return functools.partial(self._evaluate, name)
        if would_lose_gradient((self._args, self._kwargs)):
            raise not_differentiable(label)
        theirs = getattr(self._theirs, name)
        return (
            (lambda *args, **kw: call_plain(label, theirs, args, kw))
            if callable(theirs)
            else theirs
        )


def _then(last: Formula, first: Formula) -> Formula:
    return lambda *args, **kwargs: last(first(*args, **kwargs))


def complete(formulas: dict[str, Formula]) -> dict[str, Formula]:
    """Add each tail or its logarithm, if the other is there."""
    for tail in ("cdf", "sf"):
        if tail in formulas:
            formulas.setdefault(f"log{tail}", _then(np.log, formulas[tail]))
        elif f"log{tail}" in formulas:
            formulas[tail] = _then(np.exp, formulas[f"log{tail}"])
    return formulas


def binder(name: str, required: Iterable[str], **defaults: float) -> Callable[..., tuple]:
    """A function that puts a call's arguments in this order, however they were passed."""
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    optional = [parameter(key, default=value) for key, value in defaults.items()]
    signature = inspect.Signature([*map(parameter, required), *optional])

    def bind(*args: object, **kwargs: object) -> tuple:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"stats.{name}: {error}; it takes {signature}") from None
        bound.apply_defaults()
        return bound.args

    return bind


def finite(df: Array) -> Array:
    """Degrees of freedom, with infinity as a number that gives the normal density to rounding."""
    return where(truth(np.equal, df, math.inf), 1e17, df)


def below(a: ArrayLike, b: ArrayLike) -> Array:
    return truth(np.less, a, b)


def is_chance(p: Array) -> Array:
    return ~(below(p, 0) | below(1, p))


def all_of(conditions: Iterable[Array]) -> Array:
    return functools.reduce(operator.and_, conditions)


def nan_unless(valid: Array, y: Array) -> Array:
    """NaN where the parameters make no sense, as in SciPy; and so is the gradient."""
    return y if not has_nodes(valid) and np.all(valid) else y * np.where(valid, 1, math.nan)
