"""``scipy.signal``: convolution and correlation in any number of dimensions, and filters."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.dtypes import FLOAT64, complex_of, promote, real_of
from ..base.types import Array, Axes, Thunks
from ..core.inputs import common_dtype
from ..cuda import arrays, runtime
from ..ops.external import scipy_module
from ..ops.linalg.matrices import MatrixOp, solved
from ..ops.math.complex import conj
from ..ops.math.convolve import Slide, flipped, middle
from ..ops.operands import axes_of, beside, inexact, is_complex, operand
from ._plain import instead_of, others

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "lfilter"]
__getattr__ = others("signal")
_BOUNDARIES: dict[str, Any] = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _check(name: str, a: Array, b: Array, mode: str) -> None:
    if a.ndim != b.ndim or mode not in ("full", "same", "valid"):
        raise ValueError(
            f"{name}: got shapes {a.shape} and {b.shape} and mode {mode!r}; give equally many "
            'axes, and "full", "same" or "valid"'
        )


def _longer_first(name: str, a: Array, b: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    for long, short in (a, b), (b, a):
        if all(long.shape[k] >= short.shape[k] for k in axes):
            return long, short
    raise ValueError(
        f'{name}: in mode "valid" one of {a.shape} and {b.shape} must be at least as long as the '
        "other on every axis"
    )


def _convolve(name: str, a: Array, b: Array, mode: str, method: str) -> Array:
    _check(name, a, b, mode)
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f'{name}: method is {method!r}; give "auto", "direct" or "fft"')
    if a.ndim == 0:
        return a * b
    if 0 in a.shape + b.shape:
        raise ValueError(f"{name}: got shapes {a.shape} and {b.shape}; give no empty array")
    if mode == "valid":
        a, b = _longer_first(name, a, b, range(a.ndim))
    if method == "auto":  # As SciPy would on either device, since the FFT spreads a NaN everywhere.
        outlines = (np.broadcast_to(0.0, x.shape) for x in (a, b))
        method = scipy_module("signal").choose_conv_method(*outlines, mode.replace("same", "full"))
    if method == "fft" and runtime.active:
        return fftconvolve(a, b, mode)
    y = Slide.apply(a, flipped(b), full=mode != "valid", method=method)
    return middle(y, a.shape) if mode == "same" else y


def _planar(
    name: str, a: Array, b: Array, mode: str, boundary: str, fillvalue: ArrayLike, late: bool
) -> Array:
    """``late`` puts the centre of an even length after the middle instead of before it."""
    if a.ndim != 2 or b.ndim != 2 or boundary not in _BOUNDARIES:
        raise ValueError(
            f"{name}: got shapes {a.shape} and {b.shape} and boundary {boundary!r}; give matrices, "
            'and "fill", "wrap" or "symm"'
        )
    if mode in ("full", "same"):
        centred = [((m - late) // 2, (m - 1 + late) // 2) for m in b.shape]
        if boundary == "fill" and type(fillvalue) in (int, float) and fillvalue == 0:
            y = _convolve(name, a, b, "full", "direct")  # A small a is not padded to b's size.
            part = [slice(end, end + n) for (_, end), n in zip(centred, a.shape, strict=True)]
            return y[*part] if mode == "same" else y
        widths = centred if mode == "same" else [(m - 1, m - 1) for m in b.shape]
        padded = np.pad(a, widths, _BOUNDARIES[boundary])
        inside = np.pad(np.ones(a.shape, bool), widths)
        a = np.where(inside, padded, operand(fillvalue)) if boundary == "fill" else padded
    return _convolve(name, a, b, "valid" if mode in ("full", "same") else mode, "direct")


@instead_of("signal")
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """The convolution of two arrays with equally many axes.

    Example:
        >>> convolve(rm.Node([1, 2]), [1, 10]).as_ndarray()
        array([ 1., 12., 20.], dtype=float32)
    """
    return _convolve("convolve", operand(in1), operand(in2), mode, method)


@instead_of("signal")
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Array:
    """The convolution with the conjugate of ``in2`` reversed.

    Example:
        >>> correlate(rm.Node([1, 2]), [1, 10]).as_ndarray()
        array([10., 21.,  2.], dtype=float32)
    """
    return _convolve("correlate", operand(in1), flipped(conj(operand(in2))), mode, method)


@instead_of("signal")
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Axes = None) -> Array:
    """`convolve` by way of the FFT, along ``axes``. The other axes broadcast.

    Example:
        >>> fftconvolve(rm.Node([1, 2, 3]), [1, 1], "valid").shape
        (2,)
    """
    a, b = operand(in1), operand(in2)
    _check("fftconvolve", a, b, mode)
    along = [k for k in axes_of("fftconvolve", a, axes) if 1 not in (a.shape[k], b.shape[k])]
    lengths = [a.shape[k] + b.shape[k] - 1 for k in along]
    sizes = [scipy_module("fft").next_fast_len(n, real=True) for n in lengths]
    real = "c" not in (a.dtype.kind, b.dtype.kind)
    there, back = (np.fft.rfftn, np.fft.irfftn) if real else (np.fft.fftn, np.fft.ifftn)
    spectra = (there(beside(x, a, b), sizes, along) for x in (a, b))
    padded = back(np.multiply(*spectra), sizes, along) if along else a * b
    ends = dict(zip(along, lengths, strict=True))
    full = padded[tuple(slice(ends.get(k)) for k in range(a.ndim))]
    if mode == "valid":
        _longer_first("fftconvolve", a, b, along)
        overlaps = {k: abs(a.shape[k] - b.shape[k]) + 1 for k in along}
        return middle(full, [overlaps.get(k, n) for k, n in enumerate(full.shape)])
    return full if mode == "full" else middle(full, a.shape)


@instead_of("signal")
def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
) -> Array:
    """`convolve` of two matrices, with a choice of what lies beyond the edges of the first.

    Example:
        >>> convolve2d(rm.Node([[1, 2]]), [[1, 1]], "same", "wrap").as_ndarray()
        array([[3., 3.]], dtype=float32)
    """
    return _planar("convolve2d", operand(in1), operand(in2), mode, boundary, fillvalue, False)


@instead_of("signal")
def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
) -> Array:
    """`correlate` of two matrices, with a choice of what lies beyond the edges of the first.

    Example:
        >>> correlate2d(rm.Node([[1, 2]]), [[1, 10]], "valid").as_ndarray()
        array([[21.]], dtype=float32)
    """
    kernel = flipped(conj(operand(in2)))
    return _planar("correlate2d", operand(in1), kernel, mode, boundary, fillvalue, True)


class Recurrence(MatrixOp):
    """y in ``sum(a[0, k] * y[t - k] for each k) = x[t]``, down each column of x."""

    reads, _core_ndims = ("y", "a"), (2, 2)

    @staticmethod
    def forward(xp: ModuleType, a: Array, x: Array) -> Array:
        def each(*stacks: Array) -> Array:
            a, x = (arrays.to_device(stack, False) for stack in stacks)
            run = scipy_module("signal").lfilter
            results = [run([1], a[place][0], x[place], 0) for place in np.ndindex(x.shape[:-2])]
            return xp.asarray(np.reshape(results, x.shape))

        runtime.refuse_in_capture("calls scipy.signal.lfilter on the host")
        return solved(xp, each, a, x)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, x: Array) -> Thunks:
        dx = Recurrence.on(a, dy[..., ::-1, :])[..., ::-1, :]

        def at(lag: int) -> Array:
            return (dx[..., lag:, :] * y[..., : -lag or None, :]).sum((-2, -1), keepdims=True)

        return (lambda: -xp.concatenate([*map(at, range(a.shape[-1]))], -1)), (lambda: dx)


@instead_of("signal")
def lfilter(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None
) -> Any:
    """The y whose convolution with a is that of x with b; given a first state zi, also the last.

    Example:
        >>> lfilter([1], [1, -0.5], rm.Node([4, 0, 1])).as_ndarray()
        array([4., 2., 2.], dtype=float32)
    """
    given = [np.atleast_1d(inexact(each)) for each in (b, a, x, zi) if each is not None]
    # Rounding to 32 bits can move the poles of a sharp filter out of the unit circle.
    b, a, *series = (each.astype(promote(each.dtype, FLOAT64)) for each in given)
    signals, *state = (np.moveaxis(each, axis, 0) for each in series)
    n, delays, rest = len(signals), max(len(a), len(b)) - 1, signals.shape[1:]
    if a.ndim + b.ndim > 2 or (state and len(state[0]) != delays):
        raise ValueError(
            f"lfilter: got the shapes {[each.shape for each in given]}; give vectors for b and a, "
            f"and a zi of length {delays} along the axis"
        )

    def through(taps: Array, y: Array) -> Array:
        kernel = np.pad(taps / a[0], (0, delays + 1 - len(taps)))
        return convolve(y, kernel.reshape(-1, *[1] * len(rest)), method="direct")

    def result(y: Array) -> Array:
        dtype = real_of(common_dtype(tuple(given)))
        return np.moveaxis(y, 0, axis).astype(complex_of(dtype) if is_complex(y) else dtype)

    drive = through(b, signals)
    if state:
        drive = drive + np.pad(state[0], [(0, n)] + [(0, 0)] * len(rest))
    y = drive[:n]
    if len(a) > 1:
        y = Recurrence.apply(a[None] / a[0], y.reshape(n, -1)).reshape(y.shape)
    return (result(y), result((drive - through(a, y))[n:])) if state else result(y)
