"""Guards around the ops that users define, against slips that would give wrong gradients silently.

The library's own ops keep these rules by themselves, and pay nothing for them.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import trees
from ..base.types import Array, Thunks
from ..core import Node, dispatch
from ..core.grads import Grads
from ..core.inputs import gather_lists
from ..core.op import GUARDS
from ..core.record import by_name
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue


@GUARDS.append
def _guard(cls: Any) -> None:
    """Wrap the formulas that a user's `Op` defines, and the way it is called."""
    for name, wrap in ("forward", _forward), ("gradients", _gradients):
        member = vars(cls).get(name)
        if member is not None:
            kind = classmethod if isinstance(member, classmethod) else staticmethod
            formula = getattr(member, "__func__", member)
            setattr(cls, name, kind(functools.wraps(formula)(wrap(cls, formula))))
    if vars(cls).keys() & {"_backward_cpu", "_backward_gpu"}:
        cls._has_user_hooks = True
    if "_oper_gpu" in vars(cls):
        cls._oper_complex = vars(cls)["_oper_gpu"]
    if not hasattr(cls._apply, "_is_guarded"):
        cls._apply = classmethod(_recording(cls._apply.__func__))
        cls._send = _sending(cls._send)


def _sending(send: Callable[..., None]) -> Callable[..., None]:
    def marked(self: Node, context: Grads, gradients: Any) -> None:
        context._has_foreign = True
        send(self, context, gradients)

    return marked


def _recording(apply: Callable[..., Any]) -> Any:
    def guarded(cls: Any, inputs: tuple, options: dict[str, Any]) -> Any:
        for name, value in options.items():
            if dispatch.would_lose_gradient(value):
                raise TypeError(
                    f"{cls.__name__}: {name}= has history, but keyword arguments are options "
                    "and get no gradient; pass it by position, or pass rm.constant(node)"
                )
        if options and dispatch.would_lose_gradient(inputs):  # Backward must see these values.
            options = trees.map_leaves(_snapshot, options, np.ndarray | GPUValue)
        result = apply(cls, inputs, options)
        if isinstance(result, Node) and (record := result._record).inputs:
            if not record.on_gpu:  # So that a slip in its `reads` shows at every size.
                cls._trim(record, inputs, record.constants, ())
            if cls._has_user_hooks and record.attributes is None:
                record.attributes = by_name(gather_lists(inputs))
        return result

    guarded._is_guarded = True  # type: ignore[attr-defined]
    return guarded


def _snapshot(value: Any) -> Any:
    return value.copy()


class _Shield:
    """Keeps one formula from writing to its arguments.

    It is given copies until a call has been seen to leave them alone. After that host arrays are
    read-only views; device arrays cannot be.
    """

    def __init__(self, cls: type, formula: str) -> None:
        self._error = (
            f"{cls.__name__}: {formula} writes to one of its arguments, which other Nodes share; "
            "make a new array, as in `x = x * 2` instead of `x *= 2`"
        )
        self._trusted: set[type] = set()

    def lend(self, values: tuple) -> tuple[list[Any], Callable[..., Any]]:
        """What to give the formula, and a function that runs code which was given that."""
        lent, copies = list(values), []
        for position, value in enumerate(values):
            if type(value) is np.ndarray and np.ndarray in self._trusted:
                lent[position] = value.view()
                lent[position].setflags(write=False)
            elif _is_raw(value) and type(value) not in self._trusted:
                lent[position] = arrays.copy(value)
                copies.append((value, lent[position]))
        return lent, functools.partial(self._run, copies)

    def _run(self, copies: list[Any], work: Callable, /, *args: object, **kwargs: object) -> Any:
        result = work(*args, **kwargs)
        if copies and runtime.local.watch is None:
            if any(_bytes(original) != _bytes(copy) for original, copy in copies):
                self._trusted.clear()
                raise ValueError(self._error)
            self._trusted.add(type(copies[0][0]))
        return result


def _is_raw(value: object) -> bool:
    return type(value) is np.ndarray or runtime.is_cupy(value)


def _bytes(array: Array) -> bytes:
    return arrays.to_device(array, False).tobytes()


def _overlap(a: Any, b: Any) -> bool:
    if type(a) is np.ndarray:
        return type(b) is np.ndarray and np.may_share_memory(a, b)
    return runtime.is_cupy(a) and runtime.is_cupy(b) and a.data.mem.ptr == b.data.mem.ptr


def _forward(cls: Any, formula: Callable[..., Any]) -> Callable[..., Any]:
    shield = _Shield(cls, "forward")

    def forward(*values: Any, **options: object) -> Any:
        lent, run = shield.lend(values)
        y = run(formula, *lent, **options)
        # A result that is a view of a weight would change with it.
        return arrays.copy(y) if any(_overlap(y, value) for value in values) else y

    return forward


def _gradients(cls: Any, formula: Callable[..., Any]) -> Callable[..., Any]:
    shield = _Shield(cls, "gradients")

    def gradients(*values: Any, **options: object) -> Thunks:
        lent, run = shield.lend(values)
        thunks = run(formula, *lent, **options)
        return [functools.partial(run, thunk) if callable(thunk) else thunk for thunk in thunks]

    return gradients
