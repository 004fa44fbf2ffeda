"""Ops that work element by element. On the GPU their formulas are traced into fused kernels."""

import functools
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray  # Quicker to look up than np.ndarray.

from ..base.dtypes import promote
from ..base.layout import Shape
from ..base.types import Array
from ..cuda import runtime
from ..cuda.lowering import fusion
from ..expr import trace
from . import arrays, modes
from .grads import Grads, raw_of
from .node import Node
from .op import Op
from .record import Attrs, clock
from .storage import set_flags

_TINY = 256  # Elements.
_ALL_KEPT = object()
_NO_RECORD: Any = None, None, None, None
_CPU_HOOKS = {"validate", "dtypes", "_apply", "_unwrap", "_oper_cpu", "_backward_cpu"}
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

    _is_plain: ClassVar[bool] = True  # Nothing but the two formulas runs on the CPU.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._is_plain = cls._is_plain and not (cls._has_user_hooks or vars(cls).keys() & _CPU_HOOKS)

    @classmethod
    def apply(cls, *inputs: Any, **options: Any) -> Any:
        """`Op.apply`, with a short cut for tiny host arrays, where Python is all of the cost.

        They are simply all kept, and leaves are copied instead of lent.
        """
        mode = modes.current
        if runtime.active or options or mode.observers or not cls._is_plain:
            return super().apply(*inputs, **options)
        values: list[Any] = [np]  # The result will take the place of ``xp``.
        edges, record = [], False
        for node in inputs:
            if not isinstance(node, Node):
                if type(node) is not float and type(node) is not int:
                    return super().apply(*inputs)
                values.append(float(node))
                continue
            value = node._host
            if value is None or value.size > _TINY or node._constant or node._vertex is not None:
                return super().apply(*inputs)
            if node.attrs._edges:
                record = True
            else:
                value, record = value.copy(), record or (node._auto_update and node.auto_update)
            values.append(value)
            edges.append(node)
        if not edges:
            return super().apply(*inputs)
        try:
            y = cls.forward(*values)
        except ValueError:
            return super().apply(*inputs)  # Which says what is wrong.
        values[0] = y = y if type(y) is ndarray else np.asarray(y)
        result = y.view(cls)  # `_adopt`, without the calls.
        set_flags(result, False)
        result._host, result.attrs = y, (attrs := Attrs())
        if record and mode.recording:
            attrs._edges, attrs._recorded_at = edges, next(clock)
            vertices: list[Any] = edges
            if len(edges) < len(inputs):
                vertices = [node if isinstance(node, Node) else None for node in inputs]
            attrs._record = vertices, values, options, _ALL_KEPT
        return result

    def backward(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        inputs, values, _, extra = self.attrs._record or _NO_RECORD
        short = extra is _ALL_KEPT and type(dy) is ndarray
        if not short or kwargs or context._has_overrides or context._visiting is not self:
            return super().backward(context, dy, **kwargs)
        gradients, sums = self.gradients(np, dy, *values), context._sums
        if len(gradients) != len(inputs) or None in gradients:
            return self._send(context, gradients)
        position = 0
        for vertex in inputs:  # `_send`, for host arrays that mostly fit as they are.
            if vertex is not None:
                dx, x, key = gradients[position](), values[position + 1], id(vertex)
                if type(dx) is not ndarray or dx.dtype is not x.dtype or dx.shape != x.shape:
                    context.add(vertex, dx)
                elif key not in sums:
                    sums[key] = dx
                else:
                    old = sums[key]
                    sums[key] = old + dx if type(old) is ndarray else arrays.add(old, dx)
            position += 1  # noqa: SIM113
        return None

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
        shape: Any = None
        dtype: Any = None
        for value in values:
            if type(value) is float:
                continue
            if dtype is None:
                shape, dtype = value.shape, value.dtype
            elif value.dtype is not dtype or value.shape != shape:
                shape, dtype = cls._shape(values), promote(dtype, value.dtype)
        return fusion.defer(formula.code, formula.select(values), shape, dtype)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        dy = dy if isinstance(dy, fusion.Pending) else raw_of(dy, self.dtype)
        inputs, saved, options, _ = self.attrs._record
        values, formulas = [dy, *saved], _gradient_formulas(type(self), len(inputs), **options)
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
