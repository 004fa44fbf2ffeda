"""Convolution's three passes on the handle, each by the fastest method for its shapes."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ... import config
from ...base import layout
from ...base.geometry import Geometry, Method, Result
from ...base.layout import Shape
from ...base.types import Array
from ..conv import direct, methods, staged
from ..lowering import fusion
from ..runtime import autotune, cupy
from ..runtime.binding import LibraryError
from . import backend
from .library import BaseHandle, public
from .passes import Passes

_PLANS_TIMED = 16
_INNER_PLANS_TIMED = 8
_MODEST_WORKSPACE = 64 << 20
_WORTH_RIVALS = 1 << 16  # Elements of y. Our own methods each cost a compilation to try.


class ConvolutionCalls(BaseHandle):
    """The handle's convolution methods.

    They cross-correlate, so the kernel is not flipped. x is (N, C, ...), w is (O, C / groups, ...)
    and y is (N, O, ...). ``stride``, ``padding`` and ``dilation`` are ints, or one per axis.
    """

    @public
    def convolution_forward(
        self, x: Array, w: Array, stride: Any = 1, padding: Any = 0, dilation: Any = 1
    ) -> Array:
        """y, from x and w."""
        return self._checked("y", x, w, _geometry(x.shape, w.shape, stride, padding, dilation))

    @public
    def convolution_backward_data(
        self,
        dy: Array,
        w: Array,
        x_shape: Shape,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
    ) -> Array:
        """The gradient of an x of this shape; also the forward pass of a deconvolution."""
        return self._checked("x", dy, w, _geometry(x_shape, w.shape, stride, padding, dilation))

    @public
    def convolution_backward_filter(
        self,
        x: Array,
        dy: Array,
        w_shape: Shape,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
    ) -> Array:
        """The gradient of a w of this shape."""
        return self._checked("w", x, dy, _geometry(x.shape, w_shape, stride, padding, dilation))

    def _checked(self, result: Result, a: Array, b: Array, geometry: Geometry) -> Array:
        dy = {"x": a, "w": b}.get(result)
        if dy is not None and dy.shape != geometry.y:
            raise ValueError(
                f"convolution: dy is {dy.shape}, but x {geometry.x} and w {geometry.w} give "
                f"{geometry.y}; pass the forward call's stride, padding and dilation"
            )
        y = self._convolve(result, geometry, a, fusion.cast(b, a.dtype))
        return fusion.force(fusion.cast(y, a.dtype))

    @functools.cached_property
    def _methods(self) -> dict[Any, Any]:
        """The chosen `Passes`, or the `Method` where it cannot be one."""
        return {}

    def _convolve(self, result: Result, geometry: Geometry, a: Array, b: Array) -> Array:
        """One pass, possibly pending, on operands of one type. A gradient of w may be wider."""
        key = result, geometry, a.dtype, config.snapshot()
        method = self._methods.get(key)
        with self:
            if method is not None:
                return method(a, b)[0] if type(method) is Passes else method(a, b)
            value, self._methods[key] = self._first_call(result, geometry, a, b)
        return value

    def _first_call(
        self, result: Result, geometry: Geometry, a: Array, b: Array
    ) -> tuple[Array, Passes | Method]:
        """A pass by the first choice that works, and what to call for it from now on."""
        plan: backend.Plan | staged.Staged | None
        for method in self._choices(result, geometry, a, b):
            with contextlib.suppress(LibraryError):  # An engine may decline when it is run.
                if isinstance(method, backend.Plan):
                    value, plan = method(a, b), method
                elif geometry.x[1] > methods.FEW_CHANNELS:
                    order = layout.channels_last(a.ndim)
                    value, plan = staged.stage(method, *(fusion.buffer(x, order) for x in (a, b)))
                else:  # A first layer's method casts and rearranges the image as it reads it.
                    value, plan = method(a, b), None
                return value, method if plan is None else Passes(self, (plan, 0, 1))
        method = functools.partial(methods.without_cudnn, result, geometry)
        return method(a, b), method

    def _gradients(
        self, result: Result, geometry: Geometry, dy: Array, w: Array, x: Array
    ) -> Sequence[Array]:
        """Both gradients of an op. ``result`` is the pass that gives the one for its input x."""
        settings = geometry, dy.dtype, config.snapshot()
        both = self._methods.get((result, "w", settings))
        if both is not None:
            with self:
                return both(dy, w, x)
        dy = fusion.buffer(dy, layout.channels_last(dy.ndim))
        operands, (a, b) = (dy, w, x), (2, 0) if result == "x" else (0, 2)
        dx = self._convolve(result, geometry, dy, w)
        dw = self._convolve("w", geometry, operands[a], operands[b])
        first, second = self._methods[result, *settings], self._methods["w", *settings]
        if type(first) is type(second) is Passes:
            self._methods[result, "w", settings] = first.followed_by(second, a, b)
        return dx, dw

    def _choices(self, result: Result, geometry: Geometry, a: Array, b: Array) -> Iterator[Method]:
        """Methods to try in turn: the fastest if timing is allowed, then cuDNN's own order."""
        if autotune.enabled():
            timed = self._modest_plans(result, geometry, a.dtype, _PLANS_TIMED)
            if timed and config.fusion and geometry.sizes[2] >= _WORTH_RIVALS:
                timed += self._rivals(result, geometry, a.dtype)
            if timed:
                yield autotune.fastest(timed, lambda method: method(a, b))
        yield from backend.plans(self.pointer, result, geometry, a.dtype)

    def _modest_plans(
        self, result: Result, geometry: Geometry, dtype: np.dtype, count: int
    ) -> list[Method]:
        """The first plans whose workspace is no larger than the tensors, to keep the peak low."""
        limit = max(sum(geometry.sizes) * dtype.itemsize, _MODEST_WORKSPACE)
        found = backend.plans(self.pointer, result, geometry, dtype)
        plans = list(itertools.islice((plan for plan in found if plan.workspace <= limit), count))
        # With the largest block in the pool first, the others are cut from it instead of added.
        with contextlib.suppress(MemoryError):
            cupy.cuda.alloc(max((plan.workspace for plan in plans), default=0))
        return [*plans]

    def _rivals(self, result: Result, geometry: Geometry, dtype: np.dtype) -> Iterator[Method]:
        if geometry.is_pointwise and geometry.groups == 1:
            yield methods.by_products(result, geometry)
        if direct.applies(result, geometry, dtype):
            yield functools.partial(direct.run, result, geometry)
        for recast in methods.promising(geometry, dtype):
            if recast.inner.sizes[0] * dtype.itemsize > config.workspace_limit:
                continue
            inner = self._modest_plans(result, recast.inner, dtype, _INNER_PLANS_TIMED)
            if recast.inner.is_pointwise:
                inner.append(methods.by_products(result, recast.inner))
            for method in inner:
                yield functools.partial(recast.run, result, method)


def _geometry(x: Shape, w: Shape, *window: Any) -> Geometry:
    x, w = tuple(x), tuple(w)
    stride, padding, dilation = lists = [
        (int(n),) * (len(x) - 2) if isinstance(n, Integral) else tuple(map(int, n)) for n in window
    ]
    if (
        len(x) == len(w) > 2
        and all(len(values) == len(x) - 2 for values in lists)
        and min(*w[1:], *stride, *dilation, x[1]) > 0 <= min(padding)
        and x[1] % w[1] == 0 == w[0] % (x[1] // w[1])
    ):
        axes = zip(x[2:], w[2:], stride, padding, dilation, strict=True)
        size = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        if min(size) > 0:
            return Geometry(x, w, (x[0], w[0], *size), stride, padding, dilation, x[1] // w[1])
    raise ValueError(
        f"convolution: x {x} and w {w} do not fit stride {stride}, padding {padding} and dilation "
        f"{dilation}; x is (N, C, ...) and w is (O, C / groups, ...), no larger than the padded x"
    )
