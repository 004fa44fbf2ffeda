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
from ...base.geometry import Geometry, Result
from ...base.layout import Shape
from ...base.types import Sizes
from .. import runtime
from ..conv import depthwise, direct, methods, staged
from ..lowering import fusion
from ..runtime import autotune, cupy, habits
from ..runtime.binding import Refused
from ..types import Method, Value
from . import backend
from .library import BaseHandle, public
from .passes import Passes

_MOST_METHODS = 16384  # The sizes may never repeat, as with recordings of any length.
_PLANS_TIMED = 16
_INNER_PLANS_TIMED = 8
_GROUPED_PLANS_TIMED = 4  # The later ones take a hundred times as long.
_LOSS = 2e-12  # About how many seconds more an element of y takes without a compiled engine.
_MODEST_WORKSPACE = 64 << 20
_PADDED = 1.5  # For groups or odd channels, tensor cores work on padded copies of the tensors.
_WORTH_RIVALS = 1 << 16  # Elements of y. Our own methods each cost a compilation to try.


class _InTurns(functools.partial):
    """A method that frees its scratch as it goes. Staged, it would hold all of it at once."""


class ConvolutionCalls(BaseHandle):
    """The handle's convolution methods.

    They cross-correlate, so the kernel is not flipped. x is (N, C, ...), w is (O, C / groups, ...)
    and y is (N, O, ...). ``stride``, ``padding`` and ``dilation`` are ints, or one per axis.
    """

    @public
    def convolution_forward(
        self, x: Value, w: Value, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1
    ) -> Value:
        """y, from x and w."""
        return self._checked("y", x, w, _geometry(x.shape, w.shape, stride, padding, dilation))

    @public
    def convolution_backward_data(
        self,
        dy: Value,
        w: Value,
        x_shape: Shape,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
    ) -> Value:
        """The gradient of an x of this shape; also the forward pass of a deconvolution."""
        return self._checked("x", dy, w, _geometry(x_shape, w.shape, stride, padding, dilation))

    @public
    def convolution_backward_filter(
        self,
        x: Value,
        dy: Value,
        w_shape: Shape,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
    ) -> Value:
        """The gradient of a w of this shape."""
        return self._checked("w", x, dy, _geometry(x.shape, w_shape, stride, padding, dilation))

    def _checked(self, result: Result, a: Value, b: Value, geometry: Geometry) -> Value:
        dy = {"x": a, "w": b}.get(result)
        if dy is not None and dy.shape != geometry.y:
            raise ValueError(
                f"convolution: dy is {dy.shape}, but x {geometry.x} and w {geometry.w} give "
                f"{geometry.y}; pass the forward call's stride, padding and dilation"
            )
        with self:
            y = self._convolve(result, geometry, a, fusion.cast(b, a.dtype))
        return fusion.force(fusion.cast(y, a.dtype))

    @functools.cached_property
    def _methods(self) -> dict[Any, Any]:
        """The chosen `Passes`, or the `Method` where it cannot be one."""
        return {}

    def _convolve(self, result: Result, geometry: Geometry, a: Value, b: Value) -> Value:
        """One pass, possibly pending, on operands of one type. A gradient of w may be wider."""
        key: tuple = result, geometry, a.dtype, config.snapshot()
        method, compiled = self._methods.get(key), False
        if method is None and geometry.groups > 1:  # cuDNN's best engines for groups compile.
            kind = result, geometry.w, *geometry[3:], a.dtype
            compiled = habits.is_worth_compiling(kind, geometry.x, _LOSS * geometry.sizes[2])
            key = key if compiled else (*key, "for now")
            method = self._methods.get(key)
        if method is not None:
            return method(a, b)[0] if type(method) is Passes else method(a, b)
        if len(self._methods) >= _MOST_METHODS and runtime.local.watch is None:
            self._methods.clear()
            runtime.invalidate_graphs()  # A plan owns the kernels that were compiled for it.
        try:
            value, self._methods[key] = self._first_call(result, geometry, a, b, compiled)
        except Refused as refusal:
            self._methods[key] = functools.partial(_refuse, str(refusal))
            raise
        return value

    def _first_call(
        self, result: Result, geometry: Geometry, a: Value, b: Value, compiled: bool
    ) -> tuple[Value, Passes | Method]:
        """A pass by the first choice that works, and what to call for it from now on."""
        plan: backend.Plan | staged.Staged | None
        # A first layer's method casts and rearranges the image as it reads it, so is not staged.
        may_stage = geometry.x[1] > methods.FEW_CHANNELS
        for method in self._choices(result, geometry, a, b, compiled):
            with contextlib.suppress(Refused):  # An engine may decline when it is run.
                if may_stage and not isinstance(method, backend.Plan | _InTurns):
                    order = layout.channels_last(a.ndim)
                    value, plan = staged.stage(method, *(fusion.buffer(x, order) for x in (a, b)))
                else:
                    value, plan = method(a, b), method if isinstance(method, backend.Plan) else None
                return value, method if plan is None else Passes(self, (plan, 0, 1))
        raise Refused(f"convolution: cuDNN has no engine for {geometry} in {a.dtype}; use rm.conv")

    def _gradients(
        self, result: Result, geometry: Geometry, dy: Value, w: Value, x: Value
    ) -> Sequence[Value]:
        """Both gradients of an op. ``result`` is the pass that gives the one for its input x."""
        settings = geometry, dy.dtype, config.snapshot()
        both = self._methods.get((result, "w", settings))
        if both is not None:
            return both(dy, w, x)
        dy = fusion.buffer(dy, layout.channels_last(dy.ndim))
        operands, (a, b) = (dy, w, x), (2, 0) if result == "x" else (0, 2)
        dx = self._convolve(result, geometry, dy, w)
        dw = self._convolve("w", geometry, operands[a], operands[b])
        first, second = (self._methods.get((each, *settings)) for each in (result, "w"))
        if type(first) is Passes and type(second) is Passes:
            self._methods[result, "w", settings] = first.followed_by(second, a, b)
        return dx, dw

    def _choices(
        self, result: Result, geometry: Geometry, a: Value, b: Value, compiled: bool
    ) -> Iterator[Method]:
        """Methods to try in turn: the one that timing found, then cuDNN's own order."""
        lengths, dtype = autotune.bucket(geometry.x[0], *geometry.x[2:]), a.dtype
        problem = "convolution", result, lengths, geometry.w, *geometry[3:], dtype.name, compiled
        count = _PLANS_TIMED if geometry.groups == 1 else _GROUPED_PLANS_TIMED
        if (name := autotune.recall(problem)) is not None:
            with contextlib.suppress(Refused):
                yield self._named(result, geometry, dtype, name)
        elif autotune.enabled() and (
            timed := self._plans(result, geometry, dtype, count, compiled)
        ):
            if config.fusion and geometry.sizes[2] >= _WORTH_RIVALS:
                timed |= self._rivals(result, geometry, dtype)
            expected = {"patches": methods.seconds_by_patches(geometry, dtype)}
            yield timed[autotune.fastest(problem, timed, lambda method: method(a, b), expected)]
        yield from backend.plans(self.pointer, result, geometry, dtype, compiled)

    def _plans(
        self, result: Result, geometry: Geometry, dtype: np.dtype, count: int, compiled: bool
    ) -> dict[str, Method]:
        """The first plans whose workspace is about the tensors' size at most, for a low peak."""
        limit = max(_PADDED * sum(geometry.sizes) * dtype.itemsize, _MODEST_WORKSPACE)
        found = backend.plans(self.pointer, result, geometry, dtype, compiled)
        plans = list(itertools.islice((plan for plan in found if plan.workspace <= limit), count))
        # With the largest block in the pool first, the others are cut from it instead of added.
        with contextlib.suppress(MemoryError):
            cupy.cuda.alloc(max((plan.workspace for plan in plans), default=0))
        return {plan.name: plan for plan in plans}

    def _rivals(self, result: Result, geometry: Geometry, dtype: np.dtype) -> dict[str, Method]:
        """Our methods by name. That of a recast has its inner method's after a slash."""
        rivals: dict[str, Method] = {}
        for outer, recast in _recasts(geometry, dtype).items():
            inner = self._plans(result, recast.inner, dtype, _INNER_PLANS_TIMED, False)
            if recast.inner.is_pointwise:
                inner["products"] = methods.by_products(result, recast.inner)
            for name, method in inner.items():
                rivals[f"{outer}/{name}"] = functools.partial(recast.run, result, method)
        return rivals | _own_methods(result, geometry, dtype)

    def _named(self, result: Result, geometry: Geometry, dtype: np.dtype, name: str) -> Method:
        outer, _, inner = name.partition("/")
        if name.startswith("engine"):
            return backend.named_plan(self.pointer, result, geometry, dtype, name)
        if inner and (recast := _recasts(geometry, dtype).get(outer)):
            method = self._named(result, recast.inner, dtype, inner)
            return functools.partial(recast.run, result, method)
        if own := _own_methods(result, geometry, dtype).get(name):
            return own
        raise Refused(f"convolution: {name} does not serve {geometry}")


def _own_methods(result: Result, geometry: Geometry, dtype: np.dtype) -> dict[str, Method]:
    found: dict[str, Method] = {}
    if geometry.is_pointwise and geometry.groups == 1:
        found["products"] = methods.by_products(result, geometry)
    if direct.applies(result, geometry, dtype):
        found["direct"] = functools.partial(direct.run, result, geometry)
    if depthwise.applies(geometry):
        found["depthwise"] = functools.partial(depthwise.run, result, geometry)
    if "products" not in found:  # For some shapes, most with groups, all of cuDNN's are very slow.
        found["patches"] = _InTurns(methods.without_cudnn, result, geometry)
    return found


def _recasts(geometry: Geometry, dtype: np.dtype) -> dict[str, methods.Recast]:
    most = min(config.workspace_limit // dtype.itemsize, 2**31 - 1)
    found = enumerate(methods.promising(geometry, dtype))
    return {f"recast {n}": recast for n, recast in found if recast.inner.sizes[0] <= most}


def _refuse(reason: str, a: Value, b: Value) -> Value:
    raise Refused(reason)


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
