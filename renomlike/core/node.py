"""A NumPy array that remembers how it was made."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy import ndarray  # Quicker to look up than np.ndarray.
from numpy.typing import ArrayLike

from .. import config
from ..base import trees
from ..base.dtypes import FLOAT32, promote
from ..base.layout import placeholder
from ..base.types import Array
from ..cpu import fused
from ..cuda import arrays, runtime
from ..cuda.lowering import fusion
from . import dispatch, graph, hooks, modes
from .dispatch import copy_of
from .grads import Grads
from .interception import interceptable, intercepted
from .members import Members
from .modes import complain, refuse_if_strict
from .record import NO_RECORD, UNFUSED, Attrs, Piece, Record
from .storage import HOST_TYPES, Storage, raw_of, set_flags

DECAY_LATER: Any = object()  # As ``weight_decay``: the caller will call `Grads._decay` itself.


def report_wrapping(name: str) -> None:
    complain(
        f"{name}: the values have history, which the new {name} does not keep; use the Node itself "
        "or np.stack(nodes) to keep it, or as_ndarray() or rm.constant to drop it on purpose"
    )


class Node(Members):
    """An array that records the ops applied to it, so that they can be differentiated.

    Nodes are read-only, and ``+=`` rebinds the name. An op keeps its history if one of its inputs
    is a `Variable` that is being trained, or has history itself.

    Args:
        value: An array, number or `GPUValue`. It is copied, and cast to ``precision``.

    Example:
        >>> x = rm.Variable([1.0, 2.0])
        >>> y = np.sum(x**2)
        >>> float(y), y.grad().get(x)
        (5.0, array([2., 4.], dtype=float32))
    """

    weight_decay: float | None = None
    _auto_update = False
    _owners: tuple[Any, ...] = ()  # The switches of the models whose params hold this node.
    _successor: Any = None  # What a model's ``astype`` has put in its place.
    _switches: Any = None  # Its own, if a model holds it outside ``params``.
    _constant = False
    # A large result stands in the graph as a twin without values, its vertex, so that its memory
    # is freed as soon as neither the user nor a gradient formula needs it.
    _vertex: Any
    _origin: Any
    _born = 0  # No op that was recorded before this time can have used it.
    _has_own_update = False
    _lazy = False  # Whether the GPU hooks take `Pending` values, and so can fuse with them.

    def __init_subclass__(cls) -> None:
        if "_update_diff" in vars(cls) or not cls._has_own_update:
            cls._has_own_update = cls._update_diff is not Node._update_diff
            if cls._has_own_update:
                cls._update_diff = hooks.converting(cls._update_diff)  # type: ignore[method-assign]
        theirs: Any = cls.__array_finalize__
        if theirs is not Storage.__array_finalize__:  # NumPy's recipe for it has no super() call.

            def finalize(self: Any, source: object) -> None:
                theirs(self, source)
                Storage.__array_finalize__(self, source)

            cls.__array_finalize__ = finalize  # type: ignore[method-assign]
        if theirs is not Storage.__array_finalize__ or cls.__basicsize__ != Node.__basicsize__:
            cls._made_as = cls

    def __new__(cls, value: object) -> Self:
        if cls is Node and dispatch.would_lose_gradient(value):
            report_wrapping("Node")
        return cls._create_node(value)

    def __init__(self, *args: object, **kwargs: object) -> None:
        # Python calls this after a user's __new__, which has filled attrs by then.
        if "attrs" in vars(self) and not self._record.time:
            self._record_attrs((args, kwargs))

    @functools.cached_property
    def attrs(self) -> Attrs:
        """The inputs and saved values of the op that made this node."""
        return Attrs(self._record)

    @classmethod
    def _create_node(cls, value: object) -> Self:
        """An instance of this class with a copy of the value and empty ``attrs``."""
        return cls._adopt(copy_of(cls.__name__, value, config.precision))

    # ---- Recording ----

    @property
    def auto_update(self) -> bool:
        """Whether ops on this node are recorded: not while its model is outside ``train()``."""
        if self._auto_update and not self._constant:
            for switches in self._owners:
                if switches.training:
                    return True
            return not self._owners
        return False

    @property
    def prevent_update(self) -> bool:
        """Whether its model is inside ``prevent_update()``, or it is frozen."""
        for switches in self._owners:
            if switches.prevented:
                return True
        return self._constant or (self._switches is not None and self._switches.prevented)

    @property
    def _tracked(self) -> bool:
        return True if self._record.inputs else self._auto_update and self.auto_update

    def _as_vertex(self) -> "Node":
        return self if self._vertex is None else self._vertex

    def _as_held(self) -> "Node":
        """The Node that this vertex stands for, while somebody holds it."""
        return self if self._origin is None or (node := self._origin()) is None else node

    def _make_vertex(self) -> "Node":
        memory = self._memory if self._is_placeholder else placeholder(self.shape, self.dtype)
        self._vertex = twin = self._blank(memory, self._record)
        twin._origin = weakref.ref(self)
        return twin

    def _with_value(self, value: Array) -> "Node":
        """A node that holds ``value`` and passes its gradient to this vertex."""
        node = Node._adopt(value, self._record)
        node._vertex, node._auto_update = self, self._auto_update
        return node

    @classmethod
    def _adopt_several(cls, values: Sequence[Array], record: Record) -> tuple[Self, ...]:
        """The results of one call, which share its record."""
        nodes = tuple([cls._adopt(value, record) for value in values])
        if record.time:
            record.results = [weakref.ref(node._make_vertex()) for node in nodes]
        return nodes

    def _record_attrs(self, arguments: object) -> None:
        """Record a ReNom-style op, if it has stored a Node that is being differentiated."""
        attributes = vars(self.attrs)
        stored = [node for node in trees.leaves(attributes, Node) if node is not self]
        if not (modes.current.recording and any(node._tracked for node in stored)):
            self._record = unrecorded_after(stored)
            return attributes.clear()
        inputs = map(Node._as_vertex, (*stored, *trees.leaves(arguments, Node)))
        record = Record(list({id(vertex): vertex for vertex in inputs}.values()), runtime.active)
        record.attributes, record.extra = attributes, hooks.protect(attributes, arguments)
        self._record = self.attrs._record = record

    def detach_graph(self) -> None:
        """Forget, in place, the history of this node and of all its ancestors."""
        stack = [self._record]
        while stack:
            record = stack.pop()
            stack += [vertex._record for vertex in record.edges]
            record.free(0)

    # ---- The op protocol ----

    @classmethod
    def calc_value(cls, *args: object, **kwargs: object) -> Any:
        """Call ``_oper_gpu`` if CUDA is active, else ``_oper_cpu``."""
        hook = cls._oper_gpu if runtime.active else cls._oper_cpu
        run = functools.partial(hooks.call, hook, *args, **kwargs)
        return intercepted("forward", run, cls, args, kwargs)

    @classmethod
    def _oper_cpu(cls, *args: object, **kwargs: object) -> Any:
        raise _missing(cls, "_oper_cpu")

    @classmethod
    def _oper_gpu(cls, *args: object, **kwargs: object) -> Any:
        raise _missing(cls, "_oper_gpu")

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        raise _missing(type(self), "_backward_cpu")

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        raise _missing(type(self), "_backward_gpu")

    def _update_diff(self, context: Grads, dy: Any, **kwargs: object) -> None:
        """Add ``dy`` to this node's gradient."""
        key, like, sums = id(self), self._memory, context._sums
        try:
            old = sums[key]
        except KeyError:
            return context._add_elsewhere(self, dy)
        kind = type(dy)
        if kind not in context._raw_types or dy.dtype is not like.dtype or dy.shape != like.shape:
            if kind is Piece:
                return self._take_piece(context, dy)
            kind = type(dy := context._fit(self, dy))
        if old is None:
            sums[key] = dy
        elif kind in HOST_TYPES and type(old) in HOST_TYPES and dy.size < fused.SHARED:
            sums[key] = old + dy
        else:
            sums[key] = context._add(old, dy)

    _accumulate = _update_diff  # The library's own, for `Grads.add`, even if a user overrides it.

    def _take_piece(self, context: Grads, piece: Piece) -> None:
        context._collect(self, piece)

    def backward(self, context: Any = None, dy: Array | None = None, **kwargs: object) -> None:
        """Pass the summed gradient on to this node's inputs, when its turn comes."""
        if dy is None:
            raise TypeError(
                "backward: this is a hook, which needs a context and a gradient; to train, call "
                "loss.grad().update(opt), or loss.grad().get(w) for a gradient"
            )
        record = self._record
        if context._visiting is not self:
            context._schedule(self, dy)
        elif record.attributes is not None:
            hooks.backward(self, record.attributes, context, dy, **kwargs)
        elif context._create_graph:
            self._backward_recorded(context, dy)
            if context._records:
                context._kinks.pass_on(context, self, dy)
        elif not record.on_gpu:
            if type(dy) is not ndarray:
                dy = np.asarray(dy) if type(dy) in HOST_TYPES else arrays.moved(dy, False)
            self._backward_cpu(context, dy)
        elif record.extra is UNFUSED:
            self._backward_complex(context, arrays.moved(dy, True))
        else:
            dy = dy if isinstance(dy, fusion.Pending) else arrays.moved(dy, True)
            self._backward_gpu(context, dy if self._lazy else fusion.filled(dy))

    _propagate = backward  # The library's own, even if a user overrides `backward`.

    # For complex values on the GPU, and on Nodes for ``create_graph``. `Op` has both.
    _backward_complex = _backward_recorded = _backward_gpu

    # ---- Gradients ----

    def grad(
        self,
        initial: ArrayLike | None = None,
        detach_graph: bool = True,
        weight_decay: float | None = None,
        create_graph: bool = False,
        wrt: object = None,
        **kwargs: object,
    ) -> Grads:
        """Backpropagate from this node.

        Args:
            initial: The gradient of this node. It defaults to 1 for a single element.
            detach_graph: Free the graph on the way. Pass False to go through it again.
            weight_decay: Add this times its value to the gradient of each Variable whose own
                ``weight_decay`` is 0, as a layer's weights have by default.
            create_graph: Record the backward pass, so that the gradients can be differentiated.
                It keeps the graph.
            wrt: A Node, or Nodes in a list, tuple or dict. Only they get gradients, only what lies
                between them and this node is visited, and the graph is kept.
            **kwargs: Passed on to user-defined hooks.
        """
        grads, targets = Grads(create_graph), None if wrt is None else trees.leaves(wrt)
        if targets and not all(isinstance(target, Node) for target in targets):
            kinds = ", ".join(sorted({type(target).__name__ for target in targets}))
            raise TypeError(f"grad: wrt must hold only Nodes, not {kinds}; wrap it in rm.Variable")
        if self._record.freed_at:
            graph.report_freed(self)
        if not self._tracked:
            return grads
        initial, grads._kwargs = self._seed(initial, create_graph), kwargs
        since = 0 if targets is None else graph.birth(targets)
        whole = graph.behind([self._as_vertex()], since, targets is None)
        free = detach_graph and targets is None and not create_graph
        grads._run([(self, initial)], whole, targets, free)
        if weight_decay is not DECAY_LATER:
            grads._decay(weight_decay)
        return grads

    def _seed(self, initial: Any, create_graph: bool) -> Any:
        """The gradient that backward starts from, out of the reach of the caller's later writes."""
        if initial is None:
            if self.size != 1:
                raise ValueError(
                    f"grad: the node has shape {self.shape}, so it needs an initial gradient; "
                    "pass one of that shape, or reduce with rm.sum first"
                )
            return arrays.one(self.dtype, self._record.on_gpu)
        shape = initial.shape if hasattr(initial, "shape") else np.shape(initial)
        if len(shape) > self.ndim and math.prod(shape) == 1:
            initial = initial.reshape(()) if hasattr(initial, "reshape") else np.squeeze(initial)
        elif arrays.broadcast_axes(shape, self._memory.shape) is None:
            raise ValueError(
                f"grad: initial has shape {shape} but the node has {self.shape}; "
                "give one value per element, or a single number"
            )
        if isinstance(initial, Node) and create_graph:
            return initial
        if isinstance(initial, Node) and runtime.active:
            return initial._lend(initial._device_value())
        if isinstance(initial, Node) and initial._record.time and initial._record.lender is None:
            return initial
        return copy_of("grad", initial, promote(self.dtype, FLOAT32))

    def _as_gradient(self, value: Any) -> Any:
        """This node's gradient as users get it: sharing nothing that they could write to."""
        if isinstance(value, Node):
            return value
        return Node._adopt(value) if runtime.on_device(value) else fused.copy(value)

    def _fit_recorded(self, dy: Any) -> "Node":
        """`Grads._fit` in differentiable ops."""
        if not isinstance(dy, Node):
            dy = arrays.copy(raw_of(dy, self.dtype))
            dy = Node._adopt(arrays.convert("grad", dy, dy.dtype, True) if runtime.active else dy)
        if dy.shape != (shape := self.shape):
            axes = arrays.broadcast_axes(shape, dy.shape)
            if axes is None:
                dy = np.broadcast_to(dy, shape)
            else:
                dy = np.sum(dy, axes, keepdims=dy.ndim == self.ndim)
                dy = dy if dy.shape == shape else dy.reshape(shape)
        if dy.dtype != self.dtype and self.dtype.kind != "c":
            dy = dy.real
        return dy if dy.dtype == self.dtype else dy.astype(self.dtype)

    def _decayed(self, dy: Array, rate: float) -> Array:
        """A finished gradient of this node, with its weight decay."""
        recorded = isinstance(dy, Node)  # Then the decay is too, even outside ``train()``.
        value = self._with_value(arrays.copy(self._value_at_hand())) if recorded else self
        step: Any = rate * (np.conj(value) if self.dtype.kind == "c" else value)
        return dy + step if recorded else fusion.force(arrays.add(dy, step._value_at_hand()))

    # ---- Copying and writing ----

    def copy(self, order: str | None = None) -> "Node":
        """A copy without history. It is real on the host if this node is."""
        refuse_if_strict("node.copy()", self._tracked)
        if hasattr(self, "_most"):  # It stands for integers in a captured step, and cannot change.
            return self
        real = not (self._is_placeholder or self._host is None) and runtime.local.watch is None
        return Node._adopt(arrays.copy(self._host if real else self._value_at_hand()))

    def __copy__(self) -> "Node":  # This is what matplotlib keeps of the data that it plots.
        return self.copy()._real_on_host() if runtime.local.watch is None else self.copy()

    def __deepcopy__(self, memo: dict[int, object]) -> "Node":
        return self.copy()

    def __reduce__(self) -> tuple:
        return Node._adopt, (self.as_ndarray(),)

    __reduce_ex__ = object.__reduce_ex__  # Which calls the method above, whatever the protocol.

    def _require_leaf(self, name: str) -> None:
        if self._record.time or self._record.lender is not None:
            raise ValueError(
                f"{name}: this {type(self).__name__} {self.shape} was made inside a graph, which "
                "relies on its values, or is a view of a Variable; write x = rm.index_set(x, i, v) "
                "to keep the gradient, or else change a copy() or as_ndarray()"
            )

    def setflags(
        self, write: bool | None = None, align: bool | None = None, uic: bool | None = None
    ) -> None:
        """With ``write=True``, allow ``node[i] = v`` on a node that is not part of a graph."""
        if write:
            self._require_leaf("setflags")
            self._end_loans()
        if write is not None:
            self._unlocked = bool(write)
            set_flags(self, bool(write) and not self._is_placeholder)

    def __setitem__(self, index: object, value: object) -> None:
        if not self._unlocked:
            self._require_leaf("assignment")
            raise ValueError(
                f"assignment: this {type(self).__name__} is read-only; call setflags(write=True) "
                "first, or use rm.index_set for an update that differentiates"
            )
        given = [node._as_vertex() for node in trees.leaves(value, Node) if node._tracked]
        # `w[i] += 1` reads only w, whose new values are what its gradient will be for.
        if given and any(end._tracked and end is not self for end in graph.behind(given).ends):
            dispatch.report_assignment(value)
        index, value = dispatch.to_values((index, value))
        self._begin_host_write()[index] = value
        self._end_host_write()

    def copy_from(self, other: ArrayLike) -> None:
        """Overwrite the values, in place, with those of an array of the same shape."""
        self._require_leaf("copy_from")
        if np.shape(other) != self.shape:
            raise ValueError(
                f"copy_from: the source is {np.shape(other)} but the node is {self.shape}; "
                "reshape the source"
            )
        values = raw_of(other, self.dtype)
        if values.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError("copy_from: the source is complex but the node is real; pass its .real")
        self._overwrite(fusion.force(values))

    set_gpu = copy_from

    def _real_on_host(self) -> "Node":
        """An equal node without history whose host memory other libraries can read."""
        if not self._is_placeholder:
            return self
        node = type(self)._adopt(self._host_value())
        node._device = self._device if node.dtype == self.dtype else None
        node._record = unrecorded_after([self])
        return node


def unrecorded_after(inputs: Sequence[Node | None]) -> Record:
    """The record of a result without history, which notes whether an input's graph was freed."""
    freed_at = max([x._record.freed_at for x in inputs if x is not None], default=0)
    stale = freed_at and modes.current.recording
    return Record((), False, 0, freed_at=freed_at) if stale else NO_RECORD


def _missing(op: type, hook: str) -> TypeError:
    return TypeError(
        f"{op.__name__} defines no {hook}, and nothing changes device silently; define it, or "
        "write the op as an rm.Op, whose one formula serves both devices"
    )


def as_constant(value: Array) -> Node:
    """A Node that never gets a gradient, over a raw value that nothing will change."""
    node = Node._adopt(value)
    node._constant = True
    return node


@interceptable
def constant(value: object) -> Node:
    """A Node with no history that never gets a gradient, so that backward spends nothing on it.

    Use it to stop a gradient, or for input data that you keep on the GPU.

    Example:
        >>> x = rm.Variable([3.0])
        >>> (x * rm.constant(x)).grad().get(x)
        array([3.], dtype=float32)
    """
    dtype = value.dtype if isinstance(value, Node) else modes.current.precision or config.precision
    return as_constant(copy_of("constant", value, dtype))
