"""Ops whose maths is written once, for both devices and every order of derivative."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy import ndarray  # Quicker to look up than np.ndarray.

from ..base import trees
from ..base.dtypes import FLOAT32, promote, real_of
from ..base.layout import placeholder
from ..base.types import Array, Options, Unsaved, unsaved
from ..cpu.snapshots import snapshot
from ..cuda import arrays, runtime
from ..cuda.lowering.fusion import Pending, force, keep
from ..cuda.runtime import cupy
from ..cuda.types import Value
from . import dispatch, modes
from .grads import Grads
from .inputs import common_dtype, gather_lists, holds_nodes, plain_value
from .interception import intercepted
from .node import Node, unrecorded_after
from .record import NO_OPTIONS, NO_RECORD, UNFUSED, Record, Results, clock
from .variable import Variable

LARGE = 1 << 15  # Bytes from which a result is worth a separate vertex.
_SMALL = 2048  # Elements up to which a copy is quicker than a loan.
_SHARED = 1 << 18  # Bytes from which a view of a Variable is a loan too.
_NUMBERS, _NO_ARRAYS = (float, int), (float, type(None))

GUARDS: list[Callable[[type], None]] = []
"""Each is given the classes that users derive from `Op`."""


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
        allows_complex: Whether the formulas hold for complex inputs, which are refused otherwise.
            Those of a holomorphic function hold as they are, with no conjugate.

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
    allows_complex: ClassVar[bool] = False
    _takes_numbers: ClassVar[bool] = False
    _needs_all: ClassVar[bool] = False  # Whether None is refused after the first input too.
    _read: ClassVar[frozenset[int]]  # Where `reads` stand among the saved values.
    _has_user_hooks: ClassVar[bool] = False
    # `_amend(node, first input, extra)` gives what to return in the result's place.
    _amend: ClassVar[Callable[..., Node] | None] = None

    forward: ClassVar[Callable[..., Any]]
    gradients: ClassVar[Callable[..., Sequence[Any]]]

    def __init_subclass__(cls, ufunc: np.ufunc | None = None) -> None:
        super().__init_subclass__()
        if ufunc is not None:
            dispatch.implements(ufunc)(cls.apply)
        own = vars(cls).keys()
        if "gradients" in own and "reads" not in own:
            cls.reads = None
        if cls.reads is not None:
            names = list(inspect.signature(cls.gradients).parameters)[2:] if cls.reads else []
            for name in set(cls.reads) - set(names):
                raise ValueError(f"{cls.__name__}: reads names {name!r}, but gradients has {names}")
            cls._read = frozenset(map(names.index, cls.reads))
        for guard in () if modes.current.built_in else GUARDS:
            guard(cls)

    def __new__(cls, *inputs: Any, **options: object) -> Any:
        return cls.apply(*inputs, **options)

    def __init__(self, *inputs: Any, **options: object) -> None:
        pass

    # ---- Forward ----

    @classmethod
    def apply(cls, *inputs: Any, **options: object) -> Any:
        """Run the op and, if an input is being differentiated, record it."""
        try:
            if not modes.current.interceptors:
                return cls._apply(inputs, options)
            run = functools.partial(cls._apply, inputs, options)
            return intercepted("forward", run, cls, inputs, options)
        except MemoryError as error:
            if runtime.active:
                raise runtime.out_of_memory(cls.__name__, error) from None
            raise

    @classmethod
    def on(cls, *inputs: Any, **options: object) -> Any:
        """The op inside another's formula: raw values give a raw value, and Nodes a Node.

        The value stays pending if the first input is, and the op is lazy.
        """
        on_gpu = False
        for value in inputs:
            if isinstance(value, Node):
                return cls.apply(*inputs, **options)
            on_gpu = on_gpu or (type(value) is not ndarray and runtime.on_device(value))
        if on_gpu and arrays.any_complex(inputs):
            y = cls._run_complex(inputs, options)
        else:
            y = (cls._oper_gpu if on_gpu else cls._oper_cpu)(*inputs, **options)
        if type(y) is ndarray:
            return y
        y = y[0] if type(y) is tuple else y
        if on_gpu and cls._lazy and isinstance(inputs[0], Pending):
            return y
        return tuple(map(force, y)) if type(y) is Results else force(y)

    @staticmethod
    def validate(*inputs: Any, **options: object) -> None:
        """Raise if the inputs' shapes or the options are wrong. It runs on either device."""

    @classmethod
    def _oper_cpu(cls, *inputs: Any, **options: object) -> Any:
        """The result or `Results`, or a tuple of that and something extra to keep for backward."""
        return cls.forward(np, *inputs, **options)

    @classmethod
    def _oper_gpu(cls, *inputs: Any, **options: object) -> Any:
        return cls.forward(cupy, *map(force, inputs), **options)

    @classmethod
    def _oper_complex(cls, *inputs: Any, **options: object) -> Any:
        """For a GPU hook that knows only real numbers: the one that it overrides."""
        return vars(Op)["_oper_gpu"].__func__(cls, *inputs, **options)

    @classmethod
    def _fuses_complex(cls, count: int, **options: object) -> bool:
        """Whether the GPU hooks take this many complex inputs, as pending values may be."""
        return cls._lazy and "_oper_complex" not in vars(cls)

    @classmethod
    def _run_complex(cls, values: Sequence[Any], options: dict[str, object]) -> Any:
        """Refuse complex inputs, or run the op on their common type."""
        if not cls.allows_complex:
            raise TypeError(
                f"{cls.__name__}: needs real numbers but got complex ones; pass x.real, x.imag or "
                "abs(x)"
            )
        fuses = cls._fuses_complex(len(values), **options)
        if not (fuses and cls.dtypes == "any"):
            dtype = functools.reduce(promote, [x.dtype for x in values if hasattr(x, "dtype")])
            values = [arrays.cast(x, dtype) if hasattr(x, "dtype") else x for x in values]
        if fuses:
            return cls._oper_gpu(*values, **options)
        y = cls._oper_complex(*map(force, values), **options)
        is_truth = not isinstance(y, list) and y.dtype.kind == "b"
        return y.astype(real_of(dtype)) if is_truth else y, UNFUSED

    @classmethod
    def _dtype_for(cls, inputs: tuple, on_gpu: bool) -> np.dtype:
        dtype = common_dtype(inputs)
        if cls.dtypes == "autocast" and on_gpu:
            low = modes.autocast_dtype()
            return dtype if low is None or dtype.itemsize >= 8 else low
        return FLOAT32 if dtype.itemsize == 2 else dtype

    @classmethod
    def _cast(cls, x: Node, position: int, dtype: np.dtype, on_gpu: bool) -> Value:
        return x._cast_on_device(dtype) if on_gpu else x._host_value().astype(dtype)

    @classmethod
    def _plain(cls, x: Any, inputs: tuple, dtype: np.dtype | None) -> Any:
        """The raw value of an input that is no Node."""
        if x is None:
            if cls._needs_all or inputs[0] is None:
                raise _no_input(cls, "None")
            return None
        if cls._takes_numbers and arrays.is_number(x):
            return float(x)
        dtype = cls._dtype_for(inputs, runtime.active) if dtype is None else dtype
        return plain_value(cls.__name__, x, dtype, runtime.active)

    @classmethod
    def _apply(cls, inputs: tuple, options: dict[str, object]) -> Any:
        """Unwrap the inputs, run the forward hook, wrap its result, and record the call."""
        on_gpu = sheds = runtime.active  # Whether only the record might keep a large value alive.
        dtype = None if cls.dtypes == "any" else cls._dtype_for(inputs, on_gpu)
        values: list[Any] = []
        vertices: list[Node | None] = []
        changeable: tuple[int, ...] = ()  # The large host values that the caller can write to.
        constants: tuple[int, ...] = ()  # The inputs that take no gradient, counted from 1.
        tracked = typed = stale = False
        value: Any
        y: Any
        for x in inputs:
            if isinstance(x, Node):
                typed, record = True, x._record
                if x._constant:
                    vertices.append(None)
                    constants += (len(vertices),)
                else:
                    if x._vertex is None:
                        vertices.append(x)
                    else:
                        vertices.append(x._vertex)
                        sheds = True
                    if not tracked:
                        if record.inputs or (x._auto_update and x.auto_update):
                            tracked = True
                        elif record.freed_at:
                            stale = True
                if dtype is not None and x._memory.dtype != dtype:
                    value, sheds, safe = cls._cast(x, len(values), dtype, on_gpu), True, True
                elif on_gpu:
                    value, safe = x._lend(x._device_value()), True
                else:
                    value, safe = x._host, record.time > 0 and record.lender is None
                    if value is None:
                        value = x._host_value()
            else:
                vertices.append(None)
                constants += (len(vertices),)
                if type(x) in _NUMBERS and cls._takes_numbers:
                    value, safe = float(x), True
                elif x is not None and type(x) is not ndarray and holds_nodes(x):
                    return cls._apply(gather_lists(inputs), options)
                elif type(value := cls._plain(x, inputs, dtype)) in _NO_ARRAYS:
                    safe = True
                else:
                    typed, safe = True, on_gpu
            if safe:  # From later writes.
                values.append(value)
            elif value.size <= _SMALL:
                values.append(value.__copy__())  # As copy("K"), but quicker.
            else:
                changeable += (len(values),)
                values.append(value)
        if not typed:
            if not inputs:
                raise _no_input(cls, "no positional argument")
            return cls._apply((np.asarray(inputs[0]), *inputs[1:]), options)  # It gives the type.

        if cls.validate is not _NO_CHECK:
            cls.validate(*values, **options)
        if (on_gpu or not cls.allows_complex) and arrays.any_complex(values):
            y = cls._run_complex(values, options)
        elif on_gpu:
            y = cls._oper_gpu(*(values if cls._lazy else map(force, values)), **options)
        else:
            y = cls._oper_cpu(*values, **options) if options else cls._oper_cpu(*values)
        extra = lender = several = None
        if type(y) is not ndarray:
            if type(y) is tuple:
                y, extra = y
            several = type(y) is Results
            if not on_gpu:
                y = Results(map(np.asarray, y)) if several else np.asarray(y)
        recording = modes.current.recording
        tracked, apart = tracked and recording, on_gpu or several or y.nbytes >= LARGE
        if cls.views and (on_gpu or (not several and (changeable or not tracked))):
            y, lender = _unshared(y, inputs[0], on_gpu)

        if tracked:
            fixed = Options(options) if options else NO_OPTIONS
            record = Record(vertices, on_gpu, next(clock), (y, *values), fixed, extra)
            if apart or sheds or changeable:
                cls._trim(record, inputs, constants, changeable)
        else:
            record = unrecorded_after(vertices) if stale else NO_RECORD
        if several:
            return cls._adopt_several(y, record)
        node: Any = cls._adopt(y, record)
        if apart and recording and not cls._has_user_hooks:
            node._make_vertex()
        if lender is not None:
            lender._share(node)
        return node if cls._amend is None else cls._amend(node, inputs[0], extra)

    @classmethod
    def _trim(cls, record: Record, inputs: tuple, constants: tuple, changeable: tuple) -> None:
        """Keep only what backward reads, and that out of reach of later writes."""
        saved = record.saved = list(record.saved)
        for position in _unread_by(cls, len(saved), constants):
            value = saved[position]
            if type(value) is Results:
                saved[0] = [unsaved(each.shape, each.dtype) for each in value]
            elif type(value) not in _NO_ARRAYS:
                saved[position] = unsaved(value.shape, value.dtype)
        for position in changeable:
            x, value = inputs[position], saved[position + 1]
            if type(value) is Unsaved:
                continue
            if isinstance(x, Node):
                saved[position + 1], record.borrows = x._loan(value), True
            else:
                saved[position + 1] = snapshot(x, value)
        if record.on_gpu:
            keep(saved)

    @classmethod
    def _unread(cls, count: int, constants: tuple[int, ...]) -> Iterable[int]:
        """Which of ``count`` saved values backward does not read, given the inputs that take no
        gradient. The result has position 0. It is asked once."""
        if cls.reads is None:
            return ()
        spec = inspect.getfullargspec(inspect.unwrap(cls.gradients)) if cls.reads else None
        end = max(cls._read) if spec and spec.varargs in cls.reads else count
        return set(range(end)) - cls._read  # A starred name stands for all the rest.

    # ---- Backward ----

    def _saved(self) -> Sequence[Any]:
        """The result and the inputs, as `gradients` takes them; pending ones stay so if lazy."""
        record = self._record
        if record.borrows or (record.on_gpu and not self._lazy):
            return list(map(force, record.saved))
        return record.saved

    def _send(self, context: Grads, gradients: Sequence[Any]) -> None:
        """Pass on each input's gradient: a value, a function that gives it, or None for none."""
        inputs, position = context._wanted(self) if context._pruned else self._record.inputs, -1
        for vertex in inputs:
            position += 1  # Quicker than enumerate or zip.
            if vertex is not None:
                try:
                    dx = gradients[position]
                except IndexError:
                    dx = None
                if dx is None:
                    self._refuse_gradient_of(vertex, position)
                else:
                    vertex._update_diff(context, dx() if callable(dx) else dx)

    def _refuse_gradient_of(self, vertex: Node, position: int) -> None:
        if vertex._tracked:
            raise TypeError(
                f"{type(self).__name__} has no gradient for its argument {position + 1}, which "
                "has history; pass rm.constant(node) there"
            )

    def _as_nodes(self) -> list[Any]:
        """`_saved`, with the values joined to the graph again."""
        record = self._record
        y, *values = record.saved if record.on_gpu else self._saved()
        inputs = map(_rejoined, record.inputs, values)
        if record.results is None:
            return [_rejoined(self, y), *inputs]
        results = []
        for position, value in enumerate(y):
            if (vertex := record.results[position]()) is None:
                vertex = self._blank(placeholder(value.shape, value.dtype), record)
                record.results[position] = weakref.ref(vertex)
            results.append(_rejoined(vertex, value))
        return [results, *inputs]

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        self._send(context, self.gradients(np, dy, *self._saved(), **self._record.options))

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        values = [getattr(dy, "_array", dy), *self._saved()]
        several = self._record.results is not None
        values = trees.map_leaves(force, values) if several else list(map(force, values))
        self._send(context, self.gradients(cupy, *values, **self._record.options))

    def _backward_complex(self, context: Grads, dy: Array) -> None:
        Op._backward_gpu(self, context, dy)

    def _backward_recorded(self, context: Grads, dy: Any) -> None:
        self._send(context, self.gradients(np, dy, *self._as_nodes(), **self._record.options))


_NO_CHECK = Op.validate
_unread_by: Any = functools.lru_cache(4096)(lambda op, *given: tuple(op._unread(*given)))


def _no_input(op: type, given: str) -> TypeError:
    return TypeError(
        f"{op.__name__}: needs an array but got {given}; pass inputs by position, and check that "
        "forward() returns its result"
    )


def _unshared(view: Array, source: object, on_gpu: bool) -> tuple[Array, Node | None]:
    """A view that no write can show through: a copy, or else a loan from the Variable with it."""
    if on_gpu:
        moves = isinstance(source, Variable) and type(view) is not Pending
        return arrays.copy(view) if moves else view, None
    if isinstance(source, Node) and source._record.lender is not None:  # It is such a view itself.
        source = source._record.lender
    if view.nbytes >= _SHARED and isinstance(source, Variable) and not source._unlocked:
        return view, source
    return arrays.copy(view), None


def _rejoined(vertex: Node | None, value: Any) -> Any:
    if value is None or isinstance(value, float | Unsaved):
        return value
    if not runtime.on_device(value) and (vertex is None or not vertex._record.time):
        value = arrays.copy(value)
    return Node._adopt(value) if vertex is None else vertex._with_value(value)
