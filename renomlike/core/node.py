"""A NumPy array that remembers how it was made."""

import weakref
from typing import Any, Self

import numpy as np

from .. import config
from ..base.dtypes import FLOAT32, promote
from ..base.types import Array
from ..cuda import runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.lowering import fusion
from . import arrays, dispatch, display, modes
from .attributes import protect, restore
from .grads import Grads, raw_of
from .members import Members
from .record import Attrs, clock
from .storage import Storage, set_flags


def copy_of(name: str, value: Any, dtype: Any) -> Array:
    """A private raw copy of an array, number, Node or GPUValue, on the device where it is."""
    if isinstance(value, Storage | GPUValue) or runtime.is_cupy(value):
        return arrays.copy(arrays.cast(raw_of(value, value.dtype), np.dtype(dtype)))
    return arrays.as_floats(name, dispatch.map_nodes(dispatch.to_value, value), dtype).copy(
        order="K"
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

    attrs: Attrs
    weight_decay: float | None = None
    _auto_update = False
    _owners: tuple[Any, ...] = ()  # The switches of the models whose params hold this node.
    _constant = False
    # A large result stands in the graph as a twin without values, its vertex, so that its memory
    # is freed as soon as neither the user nor a gradient formula needs it.
    _vertex: Any
    _origin: Any
    _has_own_update = False

    def __init_subclass__(cls) -> None:
        cls._has_own_update = cls._update_diff is not Node._update_diff
        theirs: Any = cls.__array_finalize__
        if theirs is not Storage.__array_finalize__:  # NumPy's recipe for it has no super() call.

            def finalize(self: Any, source: Any) -> None:
                theirs(self, source)
                Storage.__array_finalize__(self, source)

            cls.__array_finalize__ = finalize  # type: ignore[method-assign]

    def __new__(cls, value: Any) -> Self:
        return cls._create_node(value)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Python calls this after a user's __new__, which has filled attrs by then.
        if vars(self.attrs) and not self.attrs._recorded_at:
            self._record_hooks((args, kwargs))

    @classmethod
    def _create_node(cls, value: Any) -> Self:
        """An instance of this class with a copy of the value and empty ``attrs``."""
        return cls._adopt(copy_of(cls.__name__, value, config.precision))

    @classmethod
    def _adopt(cls, value: Array) -> Self:
        node = cls._over(value)
        node.attrs = Attrs()
        return node

    # ---- Recording ----

    @property
    def auto_update(self) -> bool:
        """Whether ops on this node are recorded: not while its model is outside ``train()``."""
        if self._auto_update:
            for switches in self._owners:
                if switches.training:
                    return True
            return not self._owners
        return False

    @property
    def prevent_update(self) -> bool:
        """Whether its model is inside ``prevent_update()``."""
        for switches in self._owners:
            if switches.frozen:
                return True
        return False

    @property
    def _tracked(self) -> bool:
        return True if self.attrs._edges else self._auto_update and self.auto_update

    def _as_vertex(self) -> "Node":
        return self if self._vertex is None else self._vertex

    def _make_vertex(self) -> None:
        self._vertex = twin = self._blank(self.shape, self.dtype)
        twin.attrs, twin._origin = self.attrs, weakref.ref(self)

    def _with_value(self, value: Array) -> "Node":
        """A node that holds ``value`` and passes its gradient to this vertex."""
        node = Node._over(value)
        node.attrs, node._vertex, node._auto_update = self.attrs, self, self._auto_update
        return node

    def _record_hooks(self, arguments: Any) -> None:
        attrs = self.attrs
        stored = [node for node in dispatch.nodes_in(vars(attrs)) if node is not self]
        if not (modes.current.recording and any(node._tracked for node in stored)):
            attrs.clear()
            return
        inputs = [*stored, *dispatch.nodes_in(arguments)]
        vertices = {id(node._as_vertex()): node._as_vertex() for node in inputs}
        attrs._edges = list(vertices.values())
        attrs._recorded_at, attrs._on_gpu = next(clock), runtime.active
        protect(attrs, arguments)

    def detach_graph(self) -> None:
        """Forget, in place, the history of this node and of all its ancestors."""
        stack = [self]
        while stack:
            attrs = stack.pop().attrs
            stack.extend(attrs._edges)
            attrs.clear()

    # ---- The op protocol ----

    @classmethod
    def calc_value(cls, *args: Any, **kwargs: Any) -> Any:
        """Call ``_oper_gpu`` if CUDA is active, else ``_oper_cpu``."""

        def run() -> Any:
            with modes.using(recording=False, in_hook=True, observers=()):
                return (cls._oper_gpu if runtime.active else cls._oper_cpu)(*args, **kwargs)

        return modes.observed("forward", run, cls, args, kwargs)

    @classmethod
    def _oper_cpu(cls, *args: Any, **kwargs: Any) -> Any:
        raise _missing(cls, "_oper_cpu")

    @classmethod
    def _oper_gpu(cls, *args: Any, **kwargs: Any) -> Any:
        raise _missing(cls, "_oper_gpu")

    def _backward_cpu(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        raise _missing(type(self), "_backward_cpu")

    def _backward_gpu(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        raise _missing(type(self), "_backward_gpu")

    def _update_diff(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        """Add ``dy`` to this node's gradient."""
        context.add(self, dy)

    def backward(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        """Pass the summed gradient on to this node's inputs, when its turn comes."""
        if context._visiting is self:
            self._propagate(context, dy, **kwargs)
        else:
            context._schedule(self, dy)

    def _propagate(self, context: Grads, dy: Any, **kwargs: Any) -> None:
        if context._create_graph:
            raise TypeError(
                f"grad: {type(self).__name__} has its own _backward_cpu, which create_graph=True "
                "cannot differentiate; write it as an rm.Op with a `gradients` formula"
            )
        restore(self.attrs)
        on_gpu = self.attrs._on_gpu
        dy = arrays.copy(arrays.to_device(raw_of(dy, self.dtype), on_gpu))  # Hooks may write to it.
        with modes.using(recording=False, in_hook=True, observers=()):
            if on_gpu:
                self._backward_gpu(context, GPUValue._wrap(dy), **kwargs)
            else:
                self._backward_cpu(context, dy, **kwargs)

    # ---- Gradients ----

    def grad(
        self,
        initial: Any = None,
        detach_graph: bool = True,
        weight_decay: float | None = None,
        create_graph: bool = False,
        **kwargs: Any,
    ) -> Grads:
        """Backpropagate from this node.

        Args:
            initial: The gradient of this node. It defaults to 1 for a single element.
            detach_graph: Free the graph on the way. Pass False to go through it again.
            weight_decay: Add this times its value to the gradient of each Variable whose own
                ``weight_decay`` is 0, as a layer's weights have by default.
            create_graph: Record the backward pass, so that the gradients can be differentiated.
                It keeps the graph.
            **kwargs: Passed on to user-defined hooks.
        """
        grads = Grads(create_graph)
        if not self._tracked:
            return grads
        if initial is None:
            if self.size != 1:
                raise ValueError(
                    f"grad: the node has shape {self.shape}, so it needs an initial gradient; "
                    "pass one of that shape, or reduce with rm.sum first"
                )
            initial = arrays.one(self.dtype, self.attrs._on_gpu)
        elif arrays.broadcast_axes(np.shape(initial), self.shape) is None:
            raise ValueError(
                f"grad: initial has shape {np.shape(initial)} but the node has {self.shape}; "
                "give one value per element, or a single number"
            )
        elif not (create_graph and isinstance(initial, Node)):
            initial = copy_of("grad", initial, promote(self.dtype, FLOAT32))
        mode = modes.current
        before = mode.recording, mode.in_backward, mode.autocast
        mode.recording, mode.in_backward, mode.autocast = create_graph, create_graph, None
        if runtime.local.watch is not None:
            runtime.local.watch.differentiated = True
        try:
            grads._run(self, initial, detach_graph and not create_graph, kwargs)
            grads._decay(weight_decay)
        finally:
            mode.recording, mode.in_backward, mode.autocast = before
        return grads

    def _as_gradient(self, value: Any) -> Any:
        """This node's gradient as users get it: sharing nothing that they could write to."""
        if isinstance(value, Node):
            return value
        return Node._adopt(value) if runtime.on_device(value) else np.array(value)

    def _fit_recorded(self, dy: Any) -> "Node":
        """`Grads._fit` in differentiable ops."""
        if not isinstance(dy, Node):
            dy = Node._adopt(arrays.copy(raw_of(dy, self.dtype)))
        axes = arrays.broadcast_axes(self.shape, dy.shape)
        if dy.shape != self.shape:
            fits = axes is not None
            dy = np.sum(dy, axes).reshape(self.shape) if fits else np.broadcast_to(dy, self.shape)
        return dy if dy.dtype == self.dtype else dy.astype(self.dtype)

    # ---- Copying and writing ----

    def copy(self, order: Any = None) -> "Node":
        """A copy without history. It is real on the host if this node is."""
        real = not (self._is_placeholder or self._host is None) and runtime.local.watch is None
        return Node._adopt(arrays.copy(self._host if real else self._value_at_hand()))

    def __copy__(self) -> Any:  # This is what matplotlib keeps of the data that it plots.
        return self.copy()._real_on_host() if runtime.local.watch is None else self.copy()

    def _repr_html_(self) -> str:
        return display.node_html(self)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce__(self) -> Any:
        return Node._adopt, (self.as_ndarray(),)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__reduce__()

    def _require_leaf(self, name: str) -> None:
        if self.attrs._recorded_at:
            raise ValueError(
                f"{name}: this {type(self).__name__} {self.shape} was made inside a graph, which "
                "relies on its values; change a copy() or as_ndarray()"
            )

    def setflags(self, write: Any = None, align: Any = None, uic: Any = None) -> None:
        """With ``write=True``, allow ``node[i] = v`` on a node that is not part of a graph."""
        if write:
            self._require_leaf("setflags")
            self._end_leases()
        if write is not None:
            self._unlocked = bool(write)
            set_flags(self, bool(write) and not self._is_placeholder)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self._unlocked:
            self._require_leaf("assignment")
            raise ValueError(
                f"assignment: this {type(self).__name__} is read-only; call setflags(write=True) "
                "first, or use rm.index_set for an update that differentiates"
            )
        index, value = dispatch.map_nodes(dispatch.to_value, (index, value))
        self._begin_host_write()[index] = value
        self._end_host_write()

    def copy_from(self, other: Any) -> None:
        """Overwrite the values, in place, with those of an array of the same shape."""
        self._require_leaf("copy_from")
        if np.shape(other) != self.shape:
            raise ValueError(
                f"copy_from: the source is {np.shape(other)} but the node is {self.shape}; "
                "reshape the source"
            )
        self._overwrite(fusion.force(raw_of(other, self.dtype)))

    set_gpu = copy_from

    def _subtract(self, step: Array) -> None:
        """``self -= step``, in place, on the active device."""
        step = arrays.to_device(step, runtime.active)
        if runtime.active:
            operands = self._device_value(), step
            self._overwrite(
                fusion.force(fusion.defer("{0} - {1}", operands, self.shape, self.dtype))
            )
        else:
            host = self._begin_host_write()
            host -= step
            self._end_host_write()

    def _real_on_host(self) -> "Node":
        """An equal node without history whose host memory other libraries can read."""
        if not self._is_placeholder:
            return self
        node = type(self)._adopt(self._host_value())
        node._device = self._device if node.dtype == self.dtype else None
        return node


def _missing(op: type, hook: str) -> TypeError:
    return TypeError(
        f"{op.__name__} defines no {hook}, and nothing changes device silently; define it, or "
        "write the op as an rm.Op, whose one formula serves both devices"
    )


def constant(value: Any) -> Node:
    """A Node with no history that never gets a gradient, so that backward spends nothing on it.

    Use it to stop a gradient, or for input data that you keep on the GPU.

    Example:
        >>> x = rm.Variable([3.0])
        >>> (x * rm.constant(x)).grad().get(x)
        array([3.], dtype=float32)
    """
    dtype = value.dtype if isinstance(value, Node) else config.precision
    node = Node._adopt(copy_of("constant", value, dtype))
    node._constant = True
    return node
