"""Ops whose maths is written once, for both devices and every order of derivative."""

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, ClassVar, Literal

import numpy as np

from ..base.dtypes import FLOAT32
from ..base.types import Array
from ..cuda import runtime
from ..cuda.lowering.fusion import force
from ..cuda.lowering.pending import Buffer, Pending
from ..cuda.runtime import cupy
from . import arrays, dispatch, modes, user_ops
from .grads import Grads
from .inputs import common_dtype, gather_lists, holds_nodes, plain_value
from .node import Node
from .record import Attrs, Unsaved, clock, input_names, unsaved
from .variable import Variable

_LARGE = 1 << 15  # Bytes from which a result is worth a separate vertex.
_RAW = frozenset({np.ndarray, Pending, Buffer})
_PACKAGE = __name__.partition(".")[0] + "."


class Op(Node):
    """Base class for an op given by two formulas.

    ``forward(xp, *inputs, **options)`` computes the result from plain arrays, with ``xp`` standing
    for NumPy or CuPy. ``gradients(xp, dy, y, *inputs, **options)`` returns one function per input,
    each giving that input's gradient; only those needed are called, and broadcasting is undone for
    you. Under ``create_graph`` it is given Nodes, which makes the op differentiable to any order.
    Positional arguments are inputs, which after the first may be None; keyword arguments are
    options.

    Attributes:
        reads: The names of the values that ``gradients`` reads, of the result and the inputs. The
            others are not kept, and it sees only their ``shape``, ``ndim`` and ``dtype``. None
            keeps all.
        dtypes: ``"promote"`` casts the inputs to a common type of at least 32 bits, ``"autocast"``
            to the 16-bit type under `autocast`, and ``"any"`` leaves them as they are.
        views: Whether the result may share memory with an input.

    Example:
        >>> class Cube(rm.Op):
        ...     @staticmethod
        ...     def forward(xp, x):
        ...         return x**3
        ...     @staticmethod
        ...     def gradients(xp, dy, y, x):
        ...         return (lambda: 3 * x**2 * dy,)
        >>> x = rm.Variable(2.0)
        >>> float(Cube(x).grad().get(x))
        12.0
    """

    reads: ClassVar[tuple[str, ...] | None] = None
    dtypes: ClassVar[Literal["promote", "autocast", "any"]] = "promote"
    views: ClassVar[bool] = False
    # Whether the GPU methods take `Pending` inputs and gradients, and so can fuse with them.
    _lazy: ClassVar[bool] = False
    _takes_numbers: ClassVar[bool] = False
    _needs_all: ClassVar[bool] = False  # Whether None is refused after the first input too.
    _kept: ClassVar[frozenset[int] | None] = None
    _has_user_hooks: ClassVar[bool] = False

    forward: ClassVar[Callable[..., Any]]
    gradients: ClassVar[Callable[..., Sequence[Any]]]

    def __init_subclass__(cls, ufunc: Any = None) -> None:
        super().__init_subclass__()
        if ufunc is not None:
            dispatch.implements(ufunc)(cls.apply)
        own = vars(cls).keys()
        if not cls.__module__.startswith(_PACKAGE) and own & {"_backward_cpu", "_backward_gpu"}:
            cls._has_user_hooks = True
        if "gradients" in own and "reads" not in own:
            cls.reads = None
        cls._kept = None
        if cls.reads is not None:
            names = list(inspect.signature(cls.gradients).parameters)[2:] if cls.reads else []
            for name in set(cls.reads) - set(names):
                raise ValueError(f"{cls.__name__}: reads names {name!r}, but gradients has {names}")
            cls._kept = frozenset(map(names.index, cls.reads))
        if not cls.__module__.startswith(_PACKAGE):
            user_ops.guard(cls)

    def __new__(cls, *inputs: Any, **options: Any) -> Any:
        return cls.apply(*inputs, **options)

    def __init__(self, *inputs: Any, **options: Any) -> None:
        pass

    # ---- Forward ----

    @classmethod
    def apply(cls, *inputs: Any, **options: Any) -> Any:
        """Run the op and, if an input is being differentiated, record it."""
        try:
            if not modes.current.observers:
                return cls._apply(inputs, options)
            run = functools.partial(cls._apply, inputs, options)
            return modes.observed("forward", run, cls, inputs, options)
        except MemoryError as error:
            if runtime.active:
                raise runtime.out_of_memory(cls.__name__, error) from None
            raise

    @classmethod
    def on(cls, *inputs: Any, **options: Any) -> Any:
        """The op inside another's formula: raw values give a raw value, and Nodes a Node."""
        on_gpu = False
        for value in inputs:
            if isinstance(value, Node):
                return cls.apply(*inputs, **options)
            on_gpu = on_gpu or runtime.on_device(value)
        y = (cls._oper_gpu if on_gpu else cls._oper_cpu)(*inputs, **options)
        return force(y[0] if type(y) is tuple else y)

    @staticmethod
    def validate(*inputs: Any, **options: Any) -> None:
        """Raise if the inputs' shapes or the options are wrong. It runs on either device."""

    @classmethod
    def _oper_cpu(cls, *inputs: Any, **options: Any) -> Any:
        """The result, or a tuple of it and something extra to keep for backward."""
        return cls.forward(np, *inputs, **options)

    @classmethod
    def _oper_gpu(cls, *inputs: Any, **options: Any) -> Any:
        return cls.forward(cupy, *map(force, inputs), **options)

    @classmethod
    def _dtype_for(cls, inputs: tuple, on_gpu: bool) -> np.dtype:
        dtype = common_dtype(inputs)
        if cls.dtypes == "autocast" and on_gpu:
            low = modes.autocast_dtype()
            return dtype if low is None or dtype.itemsize == 8 else low
        return FLOAT32 if dtype.itemsize == 2 else dtype

    @classmethod
    def _unwrap(cls, inputs: tuple, on_gpu: bool, record: bool) -> list[Any]:
        """Raw values. One that can be overwritten comes in a box if it may outlive the call."""
        values: list[Any] = []
        dtype = None if cls.dtypes == "any" else cls._dtype_for(inputs, on_gpu)
        for value in inputs:
            if not isinstance(value, Node):
                if not (value is None or (type(value) is float and cls._takes_numbers)):
                    value = cls._plain(value, inputs, dtype, record and cls._keeps(len(values)))
            elif dtype is not None and value.dtype != dtype:
                value = (
                    value._cast_on_device(dtype) if on_gpu else value._host_value().astype(dtype)
                )
            elif on_gpu:
                raw = value._device_value()
                value = value._lease(raw) if isinstance(value, Variable) else raw
            elif record and not value.attrs._recorded_at and cls._keeps(len(values)):
                value = value._lease(value._host_value())
            else:
                value = value._host_value() if value._host is None else value._host
            values.append(value)
        return values

    @classmethod
    def _keeps(cls, position: int) -> bool:
        return cls._kept is None or position + 1 in cls._kept

    @classmethod
    def _plain(cls, value: Any, inputs: tuple, dtype: np.dtype | None, kept: bool) -> Any:
        if cls._takes_numbers and arrays.is_number(value):
            return float(value)
        dtype = cls._dtype_for(inputs, runtime.active) if dtype is None else dtype
        return plain_value(cls.__name__, value, dtype, runtime.active, kept or cls.views)

    @classmethod
    def _apply(cls, inputs: tuple, options: dict[str, Any]) -> Any:
        on_gpu = runtime.active
        record: Any = None  # Until a Node is met.
        for value in inputs:
            if isinstance(value, Node):
                record = record or value.attrs._edges or (value._auto_update and value.auto_update)
            elif value is None:
                if cls._needs_all or inputs[0] is None:
                    raise _no_input(cls, "None")
            elif holds_nodes(value):
                return cls._apply(gather_lists(inputs), options)
        if record is None and cls._takes_numbers and all(map(arrays.is_number, inputs)):
            if not inputs:
                raise _no_input(cls, "no positional argument")
            inputs = (np.asarray(inputs[0]), *inputs[1:])  # One must give the result its type.
        record = modes.current.recording if record else False
        values = cls._unwrap(inputs, on_gpu, record)
        if cls.validate is not _NO_CHECK:
            cls.validate(*values, **options)
        if on_gpu:
            y = cls._oper_gpu(*(values if cls._lazy else map(force, values)), **options)
        else:
            y = cls._oper_cpu(*[v.array if type(v) is Pending else v for v in values], **options)
        extra = None
        if type(y) is tuple:
            y, extra = y
        if not on_gpu and type(y) is not np.ndarray:
            y = np.asarray(y)
        if cls.views and _may_change(inputs[0], on_gpu, record):
            y = arrays.copy(y)
        node = cls._over(y)
        node.attrs = Attrs()
        if record:
            node._record(inputs, [y, *values], options, extra, on_gpu)
        return node

    def _record(
        self, inputs: tuple, values: list[Any], options: dict[str, Any], extra: Any, on_gpu: bool
    ) -> None:
        for position in _dropped(self._kept, len(values)):
            value = values[position]
            if not (value is None or type(value) is float):
                values[position] = unsaved(value.shape, value.dtype)
        attrs = self.attrs
        vertices: list[Any] = []
        attrs._edges = edges = []
        for value in inputs:
            vertex = None
            if isinstance(value, Node) and not value._constant:
                vertex = value if value._vertex is None else value._vertex
                edges.append(vertex)
            vertices.append(vertex)
        attrs._record = vertices, values, options, extra
        attrs._recorded_at, attrs._on_gpu = next(clock), on_gpu
        if self._has_user_hooks:
            attrs._held = {}
            vars(attrs).update(zip(input_names(len(inputs)), inputs, strict=True))
        elif on_gpu or self.nbytes >= _LARGE:
            self._make_vertex()

    # ---- Backward ----

    def _saved(self) -> list[Any]:
        """The result and the inputs, as `gradients` takes them; pending ones stay so if lazy."""
        _, values, _, _ = self.attrs._record
        if not self.attrs._on_gpu:
            return [value.array if type(value) is Pending else value for value in values]
        return values if self._lazy else list(map(force, values))

    # For each input a node with its shape and dtype, or None if it takes no gradient.
    _inputs: Any = property(lambda self: self.attrs._record[0])
    _options: Any = property(lambda self: self.attrs._record[2])
    _extra: Any = property(lambda self: self.attrs._record[3])

    def _send(self, context: Grads, gradients: Sequence[Any], **kwargs: Any) -> None:
        """Pass on each input's gradient: a value, a function that gives it, or None for none."""
        sums = context._sums
        short = not (context._has_overrides or context._create_graph)
        for vertex, dx in zip_longest(self._inputs, gradients):
            if vertex is None:
                continue
            if dx is None:
                self._refuse_gradient_of(vertex, gradients)
                continue
            if callable(dx):
                dx = dx()
            kind = type(dx)
            if short and kind in _RAW and dx.shape == vertex.shape and dx.dtype is vertex.dtype:
                old = sums.get(id(vertex))  # All that `Grads.add` would do, without the call.
                if old is not None:
                    dx = old + dx if type(old) is kind is np.ndarray else arrays.add(old, dx)
                sums[id(vertex)] = dx
            elif vertex._has_own_update:  # A user's own must not see a raw device value.
                vertex._update_diff(
                    context, vertex._as_gradient(context._fit(vertex, dx)), **kwargs
                )
            else:
                context.add(vertex, dx)

    def _refuse_gradient_of(self, vertex: Node, gradients: Sequence[Any]) -> None:
        if vertex._tracked:
            pairs = zip_longest(self._inputs, gradients)
            position = [node is vertex and dx is None for node, dx in pairs].index(True)
            raise TypeError(
                f"{type(self).__name__} has no gradient for its argument {position + 1}, which "
                "has history; pass rm.constant(node) there"
            )

    def _propagate(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        if self._has_user_hooks:
            super()._propagate(context, dy, **kwargs)
        elif context._create_graph:
            self._send(
                context, self.gradients(np, dy, *self._as_nodes(), **self._options), **kwargs
            )
        elif self.attrs._on_gpu:
            dy = dy if isinstance(dy, Pending) else arrays.to_device(dy, True)
            self._backward_gpu(context, dy if self._lazy else force(dy), **kwargs)
        else:
            dy = dy if type(dy) is np.ndarray else arrays.to_device(dy, False)
            self._backward_cpu(context, dy, **kwargs)

    def _as_nodes(self) -> list[Any]:
        """`_saved`, with the values joined to the graph again."""
        nodes = self._saved().copy()
        for position, vertex in enumerate([self, *self._inputs]):
            value = nodes[position]
            if not (value is None or isinstance(value, float | Unsaved)):
                value = force(value)
                if vertex is None or not vertex.attrs._recorded_at:
                    value = arrays.copy(value)
                nodes[position] = (
                    Node._adopt(value) if vertex is None else vertex._with_value(value)
                )
        return nodes

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        self._send(context, self.gradients(np, dy, *self._saved(), **self._options), **kwargs)

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        dy, values = force(getattr(dy, "_array", dy)), map(force, self._saved())
        self._send(context, self.gradients(cupy, dy, *values, **self._options), **kwargs)


_NO_CHECK = Op.validate


def _no_input(op: type, given: str) -> TypeError:
    return TypeError(
        f"{op.__name__}: needs an array but got {given}; pass inputs by position, and check that "
        "forward() returns its result"
    )


@functools.cache
def _dropped(kept: frozenset[int] | None, count: int) -> list[int]:
    return [] if kept is None else [position for position in range(count) if position not in kept]


def _may_change(source: Any, on_gpu: bool, record: bool) -> bool:
    """Whether a write, to the source or to the result, could show through a view of it."""
    if on_gpu:
        return isinstance(source, Variable)
    return isinstance(source, Node) and not (record and source.attrs._recorded_at)
