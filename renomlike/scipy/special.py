"""``scipy.special``: its ufuncs, which differentiate as they are, and functions built on them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.types import Array, Axes
from ..core import Node, constant
from ..ops.external import scipy_module
from ..ops.math.masks import truth
from ..ops.nn.softmax import log_softmax as _log_softmax
from ..ops.nn.softmax import logsumexp as _logsumexp
from ..ops.nn.softmax import softmax as _softmax
from ..ops.operands import inexact, is_complex, operand
from ..ops.special.op import SLOPES
from ._plain import instead_of, others, where

_UFUNCS = sorted({*SLOPES, "digamma", "jn"})
__all__ = ["log_softmax", "logsumexp", "multigammaln", "polygamma", "softmax", *_UFUNCS]
_scipy, _other = scipy_module("special"), others("special")


def __getattr__(name: str) -> Any:
    return getattr(_scipy, name) if name in (*_UFUNCS, "sinc", "softplus") else _other(name)


def _largest(x: Array, axis: Axes) -> Array:
    """What to subtract so that no exponential overflows. The results do not depend on it."""
    largest = np.max(inexact(x), axis, keepdims=True, initial=-math.inf)
    largest = constant(largest) if isinstance(largest, Node) else largest
    return np.where(truth(np.isfinite, largest), largest, 0)


@instead_of("special")
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """``log(sum(b * exp(a)))`` without overflow. Terms that are all 0 get no gradient.

    Example:
        >>> x = rm.Variable([1000.0, 1000.0])
        >>> logsumexp(x).grad().get(x)
        array([0.5, 0.5], dtype=float32)
    """
    exponents = np.atleast_1d(operand(a))
    if b is None and not return_sign and exponents.dtype.kind != "c":
        fused = _logsumexp(exponents, axis, keepdims)
        return where(truth(np.equal, fused, -math.inf), -math.inf, fused)
    exponents, weights = np.broadcast_arrays(exponents, operand(1 if b is None else b))
    unused = truth(np.equal, weights, 0)
    shift = _largest(np.where(unused, -math.inf, exponents.real), axis)
    gaps = exponents - shift
    harmless = truth(np.less, gaps.real, math.log(np.finfo(np.float32).max))
    terms = weights * np.exp(np.where(unused & ~harmless, -math.inf, gaps))
    total = np.sum(terms, axis, keepdims=keepdims)
    empty = truth(np.equal, total, 0)
    size = np.where(empty, 1, abs(total) if return_sign else total)
    y = np.where(empty, -math.inf, np.log(size) + shift.reshape(total.shape))
    return (y, np.sign(total)) if return_sign else y


@instead_of("special")
def softmax(x: ArrayLike, axis: Axes = None) -> Array:
    """``exp(x) / sum(exp(x))``, by default over all elements.

    Example:
        >>> softmax(rm.Node([0.0, 0.0])).as_ndarray()
        array([0.5, 0.5], dtype=float32)
    """
    logits = operand(x)
    if isinstance(axis, int) and not is_complex(logits):
        return _softmax(x, axis)
    terms = np.exp(logits - _largest(logits, axis))
    return terms / np.sum(terms, axis, keepdims=True)


@instead_of("special")
def log_softmax(x: ArrayLike, axis: Axes = None) -> Array:
    """The logarithm of `softmax`, which does not underflow.

    Example:
        >>> log_softmax(rm.Node([0.0, 1000.0])).as_ndarray()
        array([-1000.,     0.], dtype=float32)
    """
    logits = operand(x)
    if isinstance(axis, int) and not is_complex(logits):
        return _log_softmax(x, axis)
    gaps = logits - _largest(logits, axis)
    return gaps - np.log(np.sum(np.exp(gaps), axis, keepdims=True))


@instead_of("special")
def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The n-th derivative of the digamma function.

    Example:
        >>> round(float(polygamma(1, rm.Node(1.0))), 4)
        1.6449
    """
    order, at = operand(n), operand(x)
    # Order 0 takes the other branch, but the slope of this one must be finite there too.
    sums = _scipy.zeta(np.maximum(order, 1) + 1.0, at)
    higher = (-1.0) ** (order + 1) * _scipy.gamma(order + 1.0) * sums
    return np.where(order == 0, _scipy.psi(at), higher)


@instead_of("special")
def multigammaln(a: ArrayLike, d: int) -> Array:
    """The logarithm of the gamma function of d dimensions; NaN unless ``a > (d - 1) / 2``.

    Example:
        >>> float(multigammaln(rm.Node(2.0), 1))
        0.0
    """
    if d != int(d):
        raise ValueError(f"multigammaln: d is {d}; give a whole number of dimensions")
    at = operand(a)
    total = np.sum(_scipy.gammaln(at[..., None] - np.arange(d) / 2), -1)
    valid = truth(np.greater, at, (d - 1) / 2)
    return np.where(valid, total + d * (d - 1) / 4 * math.log(math.pi), math.nan)
