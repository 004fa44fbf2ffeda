"""Functions of one number for compiled loops.

A loop that calls the C library's ``exp`` handles one element at a time. These use only arithmetic
and selection, so the compiler can fill the vector registers. They are good to a few last places.
"""

import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from .jit import Function, emitted, inlined, per_type

# In 32 bits, so that they widen no float.
_ZERO, _HALF, _ONE, _TWO, _FLAT = cast(Iterable[float], np.array([0, 0.5, 1, 2, 40], np.float32))
_LN2_HIGH = 0.693359375  # So few bits that its products with exponents are exact.
_LN2_LOW = -2.1219444005469058e-4
_QUARTER_TURN = math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33  # Their sum is pi / 2.


@inlined()
def where(condition: bool | np.bool_, a: float, b: float) -> float:
    return a if condition else b


@inlined()
def maximum(a: float, b: float) -> float:
    return a if (a > b) | (a != a) else b


@inlined()
def minimum(a: float, b: float) -> float:
    return a if (a < b) | (a != a) else b


@inlined()
def hypot(a: float, b: float) -> float:
    long, short = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = where(long == 0, long, short / long)
    length = long * np.sqrt(_ONE + ratio * ratio)
    return where(np.isinf(a), abs(a), where(np.isinf(b), abs(b), length))


@emitted("float64")
def _product_plus(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The product of a pair of float64 plus another, rounded once."""
    return builder.fma(*(builder.extract_value(args[0], k) for k in range(2)), args[1])


@inlined()
def fmod(a: float, b: float) -> float:
    """Exact, or else NaN: for a quotient of more than 53 bits, and for an infinite b."""
    size, period = np.float64(abs(a)), np.float64(abs(b))
    quotient = np.trunc(size / period)  # Rounding may have made it 1 too large.
    rest = _product_plus((-quotient, period), size)
    return math.copysign(where(quotient < 2.0**53, rest + period * (rest < 0), np.nan), a)


@inlined("reassoc")
def add_in_any_order(total: float, term: float) -> float:
    return total + term


@inlined("contract")
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


def _types(dtype: np.dtype) -> tuple[type, type, np.finfo]:
    return dtype.type, np.dtype(f"i{dtype.itemsize}").type, np.finfo(dtype)


@per_type
def rank(dtype: np.dtype) -> Function:
    """An integer in the order of the floats, with NaN last. Only maxima of integers vectorise."""
    real, whole, _ = _types(dtype)
    largest = np.iinfo(whole).max

    def ranked(x: float) -> int:
        bits = real(x).view(whole)
        return whole(where(x != x, largest, where(bits < 0, bits ^ largest, bits)))

    return ranked


@per_type
def unrank(whole: np.dtype) -> Function:
    real, narrow, largest = np.dtype(f"f{whole.itemsize}").type, whole.type, np.iinfo(whole).max
    return lambda x: narrow(where(x < 0, x ^ largest, x)).view(real)


@per_type
def _exponentials(dtype: np.dtype) -> Function:
    """``exp(x)`` and ``expm1(x)``, from ``x = k log 2 + r``. Subnormal results are 0."""
    real, whole, info = _types(dtype)
    terms = range(7 if dtype.itemsize == 4 else 13, 1, -1)
    series = tuple(real(1 / math.factorial(n)) for n in terms)
    low, high = (np.nextafter(real(math.log(end)), real(0)) for end in (info.tiny, info.max))
    shift, rounder = info.nmant, real(1.5 * 2**info.nmant)

    def both(x: float) -> tuple[float, float]:
        inside = where(x > low, x, low)
        rounded = real(inside * real(1 / math.log(2)) + rounder)  # Its last bits hold k.
        k = rounded - rounder
        r = inside - k * real(_LN2_HIGH) - k * real(_LN2_LOW)
        rise = r + r * r * _polynomial(series, r)
        y = whole(real(real(1) + rise).view(whole) + (rounded.view(whole) << shift)).view(real)
        y = where(x < low, real(0), where(x <= high, y, x * real(np.inf)))
        return y, where((k == 0) & (x == x), rise, y - real(1))

    return both


@inlined()
def exp(x: float) -> float:
    return _exponentials(x)[0]


@inlined()
def expm1(x: float) -> float:
    return where(x == 0, x, _exponentials(x)[1])


@inlined()
def sinh(x: float) -> float:
    """NaN if the exponential overflows, which it does a little sooner than the result."""
    rise = expm1(abs(x))
    return math.copysign(_HALF * (rise + rise / (rise + _ONE)), x)


@inlined()
def cosh(x: float) -> float:
    """NaN where `sinh` is."""
    rise = expm1(abs(x))
    return _ONE + _HALF * rise * (rise / (rise + _ONE))


@inlined()
def tanh(x: float) -> float:
    rise = expm1(minimum(abs(x + x), _FLAT))
    return math.copysign(rise / (rise + _TWO), x)


@per_type
def log(dtype: np.dtype) -> Function:
    """From ``x = m 2**k``, with m near 1, and the series of ``log m = 2 atanh s``."""
    real, whole, info = _types(dtype)
    series = tuple(real(2 / n) for n in range(9 if dtype.itemsize == 4 else 21, 0, -2))
    shift, tiny, root_half = info.nmant, info.tiny, real(math.sqrt(0.5)).view(whole)
    lift = real(2**shift)

    def logarithm(x: float) -> float:
        bits = real(where(x < tiny, x * lift, x)).view(whole)
        exponent = whole(bits - root_half) >> shift
        m = whole(bits - (exponent << shift)).view(real)
        k = real(np.int32(exponent)) - where(x < tiny, real(shift), real(0))
        s = (m - real(1)) / (m + real(1))
        y = k * real(_LN2_HIGH) + (s * _polynomial(series, s * s) + k * real(_LN2_LOW))
        outside = where(x == 0, real(-np.inf), where(x < 0, real(np.nan), x))
        return where((x > 0) & (x < np.inf), y, outside)

    return logarithm


@inlined()
def log1p(x: float) -> float:
    u = _ONE + x
    lost = (x - (u - _ONE)) / u  # What rounding u took from the logarithm.
    return where(u == 1, x, log(u) + where(lost == lost, lost, _ZERO))


@inlined()
def arctanh(x: float) -> float:
    return math.copysign(_HALF * log1p(abs(x + x) / (_ONE - abs(x))), x)


@per_type
def _circular(dtype: np.dtype) -> Function:
    """``sin(x)`` and ``cos(x)``, from ``x = k pi / 2 + r`` in 64 bits. NaN for a huge x."""
    terms = range(5 if dtype.itemsize == 4 else 8, 0, -1)
    odd, even = (tuple((-1) ** n / math.factorial(2 * n + k) for n in terms) for k in (1, 0))
    real = dtype.type

    def both(x: float) -> tuple[float, float]:
        r: float = np.float64(x)
        turns = np.rint(r * (2 / math.pi))
        for part in _QUARTER_TURN:
            r = _product_plus((-turns, part), r)
        r = where(abs(x) < 2**30, r, np.nan)
        sine, cosine = r + r * r * r * _polynomial(odd, r * r), 1 + r * r * _polynomial(even, r * r)
        quarter = turns - 4 * np.floor(turns / 4)
        is_odd = (quarter == 1) | (quarter == 3)
        sine, cosine = where(is_odd, cosine, sine), where(is_odd, -sine, cosine)
        sign = where(quarter < 2, 1.0, -1.0)
        return real(sign * sine), real(sign * cosine)

    return both


@inlined()
def sin(x: float) -> float:
    return where(x == 0, x, _circular(x)[0])


@inlined()
def cos(x: float) -> float:
    return _circular(x)[1]


@inlined()
def tan(x: float) -> float:
    return sin(x) / cos(x)


@per_type
def _slope_angle(dtype: np.dtype) -> Function:
    """``arctan(t)`` for t from 0 to 1, by its series round the nearer end; and a right angle."""
    real, terms = dtype.type, range(8 if dtype.itemsize == 4 else 20, 0, -2)
    # In two halves, since the compiler unrolls no longer loop.
    odd, even = (tuple(real(1 / (2 * n + k)) for n in terms) for k in (-1, 1))

    def both(t: float) -> tuple[float, float]:
        is_steep = t > real(math.tan(math.pi / 8))
        u = where(is_steep, (t - _ONE) / (t + _ONE), t)
        v = u * u
        rest = u + u * v * (v * _polynomial(even, v * v) - _polynomial(odd, v * v))
        return where(is_steep, real(math.pi / 4) + rest, rest), real(math.pi / 2)

    return both


@inlined()
def arctan2(a: float, b: float) -> float:
    long, short = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    angle, right = _slope_angle(where(long == 0, _ZERO, where(short == long, _ONE, short / long)))
    angle = where(abs(a) > abs(b), right - angle, angle)
    return math.copysign(where(math.copysign(_ONE, b) < 0, _TWO * right - angle, angle), a)


@inlined()
def arctan(x: float) -> float:
    return arctan2(x, _ONE)


@inlined()
def arcsin(x: float) -> float:
    return arctan2(x, np.sqrt((_ONE - x) * (_ONE + x)))


@inlined()
def arccos(x: float) -> float:
    return arctan2(np.sqrt((_ONE - x) * (_ONE + x)), x)
