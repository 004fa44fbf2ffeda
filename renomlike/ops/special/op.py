"""The op behind every function of ``scipy.special``, which is imported only by its user."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from ...base.dtypes import promote
from ...base.types import Array, Thunks
from ...core import dispatch
from ...core.record import Results
from ...cpu import buffers, fused, tables
from ...cpu.parts import in_parts
from ...cuda import runtime
from ..external import External, compute
from ..nn.activation import sigmoid

Slope = Callable[..., Any]

SLOPES: dict[str, tuple[Slope | None, ...]] = {}
"""For each function and each of its inputs, ``slope(y, *inputs)``, or None if we have none."""

_COST = 8
_HOLOMORPHIC = frozenset(
    "erf erfc erfcx erfi dawsn wofz ndtr fresnel expm1 log1p exp1 expi jv yv iv kv kve hankel1 "
    "hankel2 airy gamma loggamma psi sici shichi spence wrightomega hyp0f1 hyp1f1 hyp2f1".split()
)
_NOT_TABLED = frozenset("airy fresnel shichi sici gammasgn wofz".split())  # Not smooth reals.
_ELEMENTARY: dict[str, fused.Formula] = {  # These and their slopes go through compiled loops.
    "expit": functools.partial(sigmoid.forward, np),
    "log_expit": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
}


def _is_elementary(name: str, inputs: tuple) -> bool:
    x = inputs[0]
    return name in _ELEMENTARY and buffers.is_large(x) and x.dtype.kind == "f"


def _is_tabled(name: str, inputs: tuple) -> bool:
    return len(inputs) == 1 and tables.applies(inputs[0]) and name not in _NOT_TABLED


@functools.cache
def _function(name: str) -> tables.Function:
    return functools.partial(compute, np, "special", name)


@functools.cache
def _slope(name: str) -> tables.Function:
    slope: Any = SLOPES[name][0]
    return lambda x: slope(_function(name)(x), x)


@functools.cache
def _chained(slope: Slope) -> Slope:
    return lambda dy, *rest: dy * slope(*rest)


class Special(External):
    """The function of a name. Its slopes are in `SLOPES`."""

    allows_complex = _needs_all = True
    _core_ndims = (0, 0, 0, 0)

    @staticmethod
    def validate(*inputs: Array, name: str) -> None:
        if name not in _HOLOMORPHIC and any(x.dtype.kind == "c" for x in inputs):
            raise TypeError(f"scipy.special.{name}: needs real numbers but got complex ones")

    @staticmethod
    def forward(xp: ModuleType, *inputs: Array, name: str) -> Array | Results:
        if _is_elementary(name, inputs):
            return fused.evaluate(_ELEMENTARY[name], *inputs)
        if _is_tabled(name, inputs):
            return tables.evaluate(_function(name), inputs[0])
        dtypes = [x.dtype for x in inputs if hasattr(x, "dtype")]
        dtype = functools.reduce(promote, dtypes)
        if dtype.kind == "c":  # Only the argument may be complex, not an order before it.
            inputs = (*(x.real for x in inputs[:-1]), inputs[-1])
        if name.startswith("eval_"):  # SciPy knows a polynomial by the integer type of its degree.
            runtime.refuse_in_capture(f"calls scipy.special.{name}")
            if not np.any(inputs[0] % 1):
                inputs = (xp.asarray(inputs[0]).astype(np.int64), *inputs[1:])
        y = in_parts(functools.partial(compute, xp, "special", name), *inputs, cost=_COST)
        if isinstance(y, tuple):
            return Results(part.astype(dtype, copy=False) for part in y)
        return y if y.dtype.kind == "c" else y.astype(dtype, copy=False)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, *inputs: Array, name: str) -> Thunks:
        def gradient(slope: Slope) -> Array:
            if _is_elementary(name, inputs):
                return fused.evaluate(_chained(slope), dy, y, *inputs)
            if _is_tabled(name, inputs):
                return fused.evaluate(np.multiply, dy, tables.evaluate(_slope(name), inputs[0]))
            if not isinstance(dy, list):
                return in_parts(_chained(slope), dy, y, *inputs, cost=_COST)
            pairs = zip(dy, slope(y, *inputs), strict=True)
            return functools.reduce(np.add, [d * each for d, each in pairs if d is not None])

        return [slope and functools.partial(gradient, slope) for slope in SLOPES[name]]

    def _refuse_gradient_of(self, vertex: Any, position: int) -> None:
        if vertex._tracked:
            raise TypeError(
                f"scipy.special.{self._record.options['name']} has no gradient for its argument "
                f"{position + 1}, which has history; pass rm.constant(node) there"
            )


class _Functions:
    """``sp.psi(x)`` is the op inside a formula, for raw arrays and for Nodes."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(Special.on, name=name)


sp = _Functions()


def _recognise(ufunc: np.ufunc) -> None:
    name = ufunc.__name__.removeprefix("_")  # The function zeta(s, q) calls a ufunc _zeta.
    special = sys.modules.get("scipy.special")
    if special and name in SLOPES and getattr(special, ufunc.__name__, ufunc) is ufunc:
        dispatch.implements(ufunc)(lambda *inputs: Special.apply(*inputs, name=name))


dispatch.RECOGNISERS.append(_recognise)


@dispatch.implements(np.i0)
def i0(x: Array) -> Array:
    # Its slope is SciPy's, so without history NumPy is enough.
    return Special.apply(x, name="i0") if dispatch.would_lose_gradient(x) else NotImplemented
