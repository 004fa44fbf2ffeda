"""Ops that work element by element. On the GPU their formulas are traced into fused kernels."""

import functools
import itertools
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray  # Quicker to look up than np.ndarray.

from ..base.dtypes import FLOAT16, FLOAT32, promote, real_of
from ..base.layout import Shape
from ..base.types import Array
from ..core import Grads, Node, Op, modes
from ..core.storage import raw_of
from ..cpu import fused, halves
from ..cuda.lowering import fusion
from ..expr import trace

_NOT_SMALL = object()  # As ``extra``: backward need not look at the sizes again.
_SIDE = fused.SIDE
_SAME = object()  # As a gradient's formula: it is dy.
_cache: Any = functools.cache
_broadcast = functools.lru_cache(maxsize=4096)(np.broadcast_shapes)


class Pointwise(Op):
    """An `Op` whose formulas use only operators, ufuncs, ``xp.where`` and ``xp.clip``.

    A number among the inputs stays a number, so that changing it compiles nothing new. Options
    are compiled in.

    Example:
        >>> class Bump(rm.Pointwise):
        ...     @staticmethod
        ...     def forward(xp, x):
        ...         return xp.exp(-x * x)
        ...     @staticmethod
        ...     def gradients(xp, dy, y, x):
        ...         return (lambda: -2 * x * y * dy,)
        >>> float(Bump(0.0))
        1.0
    """

    dtypes = "any"
    _lazy = True
    _takes_numbers = _needs_all = True
    _compiles: ClassVar[bool] = False  # Not a user's formula, which may read anything on the CPU.
    # Elements from which loops are planned: `fused.SHARED` if each formula is one call of NumPy.
    _large: ClassVar[int] = fused.MIDDLING

    def __init_subclass__(cls, ufunc: np.ufunc | None = None) -> None:
        super().__init_subclass__(ufunc)
        cls._compiles = modes.current.built_in

    @classmethod
    def _shape(cls, values: tuple) -> Shape:
        shapes = [value.shape for value in values if type(value) is not float]
        try:
            return _broadcast(*shapes)
        except ValueError:
            raise ValueError(
                f"{cls.__name__}: the shapes {' and '.join(map(str, shapes))} do not broadcast; "
                "counted from the end, each axis must have equal lengths or length 1"
            ) from None

    @classmethod
    def _oper_cpu(cls, *values: Any, **options: object) -> Any:
        try:
            for x in values:  # Tiny arrays are spared the call.
                if type(x) is ndarray and (x.size >= _SIDE or x.itemsize == 2):
                    small = fused.is_small(values, cls._large)
                    break
            else:
                small = True
            if small:
                return cls.forward(np, *values, **options) if options else cls.forward(np, *values)
            if cls._compiles:
                y = fused.evaluate(_host_forward(cls, **options), *values)
            else:
                y = cls.forward(np, *map(fused.widened, values), **options)
        except ValueError:
            cls._shape(values)
            raise
        dtypes = {value.dtype for value in values if type(value) is not float}
        return halves.cast(y, FLOAT16) if dtypes == {FLOAT16} else y, _NOT_SMALL

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        record = self._record
        values, options = self._saved() if record.borrows else record.saved, record.options
        if record.extra is not _NOT_SMALL:
            gradients = self.gradients(np, dy, *values, **options)
        elif self._compiles:
            wanted = tuple(vertex is not None for vertex in context._wanted(self))
            found = iter(
                fused.evaluate(_host_gradients(type(self), wanted, **options), dy, *values)
            )
            gradients = [next(found) if each else None for each in wanted]
        else:
            gradients = self.gradients(np, *map(fused.widened, (dy, *values)), **options)
        self._send(context, gradients)

    def _backward_recorded(self, context: Grads, dy: Node) -> None:
        values = [
            x.astype(FLOAT32) if isinstance(x, Node) and x.itemsize == 2 else x
            for x in (dy, *self._as_nodes())
        ]
        self._send(context, self.gradients(np, *values, **self._record.options))

    @classmethod
    def _oper_gpu(cls, *values: Any, **options: object) -> Any:
        formula = _forward_formula(cls, len(values), **options)
        shape: Any = None
        dtype: Any = None
        for value in values:
            if type(value) is float:
                continue
            if dtype is None:
                shape, dtype = value.shape, value.dtype
                continue
            if value.dtype is not dtype:
                dtype = promote(dtype, value.dtype)
            if value.shape != shape:
                try:
                    shape = _broadcast(shape, value.shape)
                except ValueError:
                    cls._shape(values)
        dtype = real_of(dtype) if formula.is_real else dtype
        return fusion.defer(formula, formula.select(values), shape, dtype)

    @classmethod
    def _fuses_complex(cls, count: int, **options: object) -> bool:
        return cls._compiles and _takes_complex(cls, count, **options)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        dy = dy if isinstance(dy, fusion.Pending) else raw_of(dy, self.dtype)
        record, shape = self._record, dy.shape
        inputs, values = context._wanted(self), (dy, *record.saved)
        for position, formula in _gradient_formulas(type(self), len(inputs), **record.options):
            if (vertex := inputs[position]) is None:
                continue
            if formula is None:
                self._refuse_gradient_of(vertex, position)
            elif formula is _SAME:
                vertex._update_diff(context, dy)
            else:
                like = vertex._memory
                dtype = like.dtype if like.shape == shape else dy.dtype
                dx = fusion.defer(formula, formula.select(values), shape, dtype)
                vertex._update_diff(context, dx)


@_cache
def _host_forward(op: type[Pointwise], **options: object) -> fused.Formula:
    return functools.partial(op.forward, np, **options)


@_cache
def _host_gradients(
    op: type[Pointwise], wanted: tuple[bool, ...], **options: object
) -> fused.Formula:
    """One formula for the wanted gradients, so that they share a pass."""

    def formula(*values: fused.Operand) -> tuple:
        thunks = itertools.chain(op.gradients(np, *values, **options), itertools.repeat(None))
        return tuple(thunk and thunk() for thunk in itertools.compress(thunks, wanted))

    return formula


@_cache
def _forward_formula(op: Any, count: int, **options: object) -> trace.Formula:
    formula = trace.Formula(op.forward(np, *trace.symbols(count), **options))
    if formula.complex_steps(()):
        raise TypeError(
            f"{op.__name__}: on the GPU a Pointwise formula cannot hold a complex number; pass it "
            "as an input and set allows_complex, or derive from rm.Op"
        )
    return formula


@_cache
def _takes_complex(op: Any, count: int, **options: object) -> bool:
    formulas = [_forward_formula(op, count, **options)]
    if not op._constant:
        formulas += [each for _, each in _gradient_formulas(op, count, **options)]
    return all(each.takes_complex for each in formulas if isinstance(each, trace.Formula))


@_cache
def _gradient_formulas(op: Any, count: int, **options: object) -> list[tuple[int, Any]]:
    """Each input's position, and a formula over dy, y and the inputs; or `_SAME`, or None."""
    symbols = trace.symbols(count + 2)
    thunks = itertools.chain(op.gradients(np, *symbols, **options), itertools.repeat(None))
    results = [thunk and thunk() for thunk in itertools.islice(thunks, count)]
    formulas = [
        dx if dx is None else _SAME if dx is symbols[0] else trace.Formula(dx) for dx in results
    ]
    return list(enumerate(formulas))
