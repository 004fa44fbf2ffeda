"""Our own pooling and LRN kernels. They walk channels-last memory and read pending values."""

import functools
import math
from typing import Any

import numpy as np

from ...base import layout
from ...base.layout import Shape
from ...base.types import CupyArray
from ...base.window import Window, tap_type
from ..lowering import fusion
from ..lowering.fusion import Source
from ..lowering.pending import Buffer, Form, form
from ..runtime import compiler
from ..types import Value

_THREADS = 256
_MOST_HALO = 4
_MOST_REPEATS = 4


@functools.lru_cache(maxsize=4096)
def image_form(shape: Shape, dtype: np.dtype) -> Form:
    return form(shape, dtype, layout.channels_last(len(shape)), (), 0)


def inline_or_compute(x: Value, window: Any = None) -> None:
    """Compute a pending ``x`` now, if that is cheaper than doing so wherever it is read."""
    if fusion.is_waiting(x):
        repeated = window and math.prod(window.kernel) > _MOST_REPEATS * math.prod(window.stride)
        if x.reads > 1 or repeated:
            fusion.settle(x)


def read(*values: Value) -> Source:
    """Images of one shape, in any layout, as these kernels read them."""
    shape = values[0].shape
    return Source(values, shape, layout.channels_last(len(shape)), shape[1])


@functools.lru_cache(maxsize=4096)
def pooling_plan(
    mode: str, adjoint: bool, window: Window, shape: Shape, pooled: Shape, dtype: np.dtype
) -> tuple[str, Shape, int, Form, Form]:
    """For ``pooling.cu``: macros, sizes, the elements spanned, and the result's and taps' forms."""
    size, axes = shape[2:], range(window.rank)
    cells = [-(-(n + p) // s) for n, p, s in zip(size, window.padding, window.stride, strict=True)]
    count = math.prod((*shape[:2], *(cells if adjoint else pooled)))
    macros = compiler.define(
        MODE=mode,
        ADJOINT=int(adjoint),
        S=dtype,
        Tap=tap_type(window.kernel),
        Offset="unsigned" if max(count, math.prod(shape)) < 2**31 else "size_t",
        RANK=window.rank,
        KERNEL=", ".join(map(str, window.kernel)),
        STRIDE=", ".join(map(str, window.stride)),
        PADDING=", ".join(map(str, window.padding)),
        TAPS=math.prod(window.kernel),
        CELL=math.prod(window.stride),
        REACH=math.prod(map(compiler.blocks, window.kernel, window.stride)),
        CLIPPED=int(any(window.end_padding(size, pooled))),
        SIZE_PARAMETERS="".join(f", const long long {n}{a}" for n in ("in", "to") for a in axes),
        IMAGE=", ".join(f"int(in{a})" for a in axes),
        POOLED=", ".join(f"int(to{a})" for a in axes),
    )
    result = image_form(shape if adjoint else (*shape[:2], *pooled), dtype)
    taps = (shape[0], *pooled, shape[1]), tap_type(window.kernel), layout.row_major(len(shape))
    return macros, (*shape, *pooled), count, result, form(*taps, (), 0)


def _launch(source: Source, name: str, plan: Any, result: object, taps: Value) -> None:
    grid = (-(-plan[2] // (_THREADS * source.code.lanes)),)
    taps = taps.memory if type(taps) is Buffer else taps
    source.launch("pooling.cu", name, grid, (_THREADS,), result, taps, *plan[1], macros=plan[0])


def pool(
    mode: str, x: Value, window: Window, pooled: Shape, taps: Value | None = None
) -> tuple[Value, Value]:
    """The pooled image, and the taps, shaped (N, *pooled, C).

    Args:
        mode: ``"AVERAGE"``; ``"MAX"``, which finds the taps; or ``"SELECT"``, which is given them.
        x: The image.
        window: A `Window`.
        pooled: The result's spatial size.
        taps: Each result's row-major position in its window.
    """
    plan = pooling_plan(mode, False, window, x.shape, pooled, x.dtype)
    y = Buffer(plan[3])
    if mode == "MAX":
        taps = Buffer(plan[4])
    if plan[2]:
        _launch(read(x), "pool", plan, y.memory, taps)
    return y, taps


def repair_maxima(x: Value, y: CupyArray, window: Window) -> None:
    """Correct cuDNN's ``y`` in place: for a window of -inf it gives the lowest finite number."""
    x = fusion.force(x)
    if not layout.is_dense(y, layout.channels_last(y.ndim)):
        x = x.reshape(-1, 1, *x.shape[2:])  # With one channel, row-major is channels-last.
    plan = pooling_plan("REPAIR", False, window, x.shape, y.shape[2:], y.dtype)
    _launch(read(x), "pool", plan, y, None)


def unpool(dy: Value, window: Any, shape: Shape, taps: Value = None) -> Value:
    """The adjoint of `pool`: each value goes to its tap or, without taps, is shared evenly."""
    mode = "AVERAGE" if taps is None else "MAX"
    plan = pooling_plan(mode, True, window, shape, dy.shape[2:], dy.dtype)
    dx = Buffer(plan[3])
    if plan[2]:
        _launch(read(dy), "unpool", plan, dx.memory, taps)
    return dx


@functools.lru_cache(maxsize=1024)
def lrn_plan(
    reach: int, backward: bool, channels: int, lanes: int, dtype: np.dtype
) -> tuple[str, int] | None:
    """The macros of ``lrn.cu`` and the elements that a block writes; None if it cannot serve."""
    halo = compiler.blocks(reach * (2 if backward else 1), lanes)
    if halo > _MOST_HALO:
        return None
    if 32 * lanes % channels == 0:  # Each warp holds whole pixels.
        halo = 0
    macros = compiler.define(S=dtype, REACH=reach, HALO=halo, BACKWARD=int(backward))
    return macros, _THREADS // 32 * (32 - 2 * halo) * lanes


def lrn(x: Value, *dy: Value, n: int, k: float, a: float, b: float) -> Value | None:
    """LRN, or with dy its gradient; None if it reaches too far."""
    channels, count = x.shape[1], x.size
    if not count:
        return x
    source = read(x, *dy)
    plan = lrn_plan(n // 2, bool(dy), channels, source.code.lanes, x.dtype)
    if plan is None:
        return None
    result, grid = Buffer(image_form(x.shape, x.dtype)), (compiler.blocks(count, plan[1]),)
    arguments = result.memory, count, channels, k, a, b
    source.launch("lrn.cu", "lrn", grid, (_THREADS,), *arguments, macros=plan[0])
    return result
