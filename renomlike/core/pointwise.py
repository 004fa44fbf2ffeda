"""Ops that work element by element. On the GPU their formulas are traced into fused kernels."""

import functools
from typing import Any

import numpy as np

from ..cuda import fusion, runtime, trace
from ..cuda.layout import Shape
from ..cuda.runtime import Array
from . import arrays
from .grads import Grads, raw_of
from .op import Op

_cache: Any = functools.cache
_broadcast = functools.lru_cache(maxsize=4096)(np.broadcast_shapes)


class Pointwise(Op):
    """An `Op` whose formulas use only operators, ufuncs, ``xp.where`` and ``xp.clip``.

    A number among the inputs stays a number, so that changing it compiles nothing new. Options
    are compiled in.
    """

    dtypes = "any"
    _lazy = True
    _takes_numbers = True

    @classmethod
    def _unwrap(cls, inputs: tuple, on_gpu: bool, record: bool) -> list[Any]:
        if not record and all(map(arrays.is_number, inputs)):
            inputs = (np.asarray(inputs[0]), *inputs[1:])
        return super()._unwrap(inputs, on_gpu, record)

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
    def _oper_cpu(cls, *values: Any, **options: Any) -> Any:
        try:
            return cls.forward(np, *values, **options)
        except ValueError:
            cls._shape(values)
            raise

    @classmethod
    def _oper_gpu(cls, *values: Any, **options: Any) -> Any:
        formula = _forward_formula(cls, len(values), **options)
        dtype = functools.reduce(runtime.promote, [v.dtype for v in values if type(v) is not float])
        return fusion.defer(formula.code, formula.select(values), cls._shape(values), dtype)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        dy = raw_of(dy, self.dtype)
        values, inputs = [dy, *self._saved()], self._inputs
        formulas = _gradient_formulas(type(self), len(inputs), **self._options)
        gradients: list[Any] = []
        for formula, vertex in zip(formulas, inputs, strict=False):
            if vertex is None or formula is None:
                gradients.append(None)
            elif formula.code == "{0}" and formula.used == [0]:
                gradients.append(dy)
            else:
                dtype = vertex.dtype if vertex.shape == dy.shape else dy.dtype
                gradients.append(
                    fusion.defer(formula.code, formula.select(values), dy.shape, dtype)
                )
        self._send(context, gradients, **kwargs)


@_cache
def _forward_formula(op: Any, count: int, **options: Any) -> trace.Formula:
    return trace.Formula(op.forward(np, *trace.symbols(count), **options))


@_cache
def _gradient_formulas(op: Any, count: int, **options: Any) -> list[trace.Formula | None]:
    thunks = op.gradients(np, *trace.symbols(count + 2), **options)
    return [thunk and trace.Formula(thunk()) for thunk in thunks]
