"""``scipy.stats``: everyday distributions, whose densities differentiate in every argument.

A distribution takes SciPy's arguments, and can be frozen as in ``norm(mean, spread).logpdf(x)``.
Its other methods, such as ``rvs``, are SciPy's own, and refuse a Node with history.
"""

from typing import Any

from .._plain import others
from .continuous import DISTRIBUTIONS as _CONTINUOUS
from .discrete import DISTRIBUTIONS as _DISCRETE
from .distribution import Distribution
from .multivariate import DISTRIBUTIONS as _MULTIVARIATE

_ALL = {each.name: each for each in (*_CONTINUOUS, *_DISCRETE, *_MULTIVARIATE)}
globals().update(_ALL)
__all__ = sorted(_ALL)
_other = others("stats")


def __getattr__(name: str) -> Any:
    theirs = _other(name)
    return Distribution(name) if hasattr(theirs, "rvs") else theirs
