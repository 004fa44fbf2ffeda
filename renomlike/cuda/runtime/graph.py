"""CUDA graphs, and watching a step to learn what its graph depends on."""

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from ...base.dtypes import is_inexact
from ...base.types import Array, CupyArray
from ...base.warnings import warn
from .. import runtime
from ..lowering import fusion
from . import cupy

T = TypeVar("T")
_TRAINING_FLAGS = attrgetter("_auto_update", "auto_update", "prevent_update", "weight_decay")


def _only_nan(values: np.ndarray) -> bool:
    return bool(values.size and np.isnan(values).all())


def check_host_array(array: np.ndarray) -> None:
    """Warn of one that seems to be made from the host memory of a Node on the device."""
    if array.size > 1 and array.dtype.kind in "fc" and _only_nan(array[array != 0]):
        warn(
            f"capture: a host array {array.shape} is NaN throughout. A step's arrays are on the "
            "GPU, where np.asarray(x), plain.dot(x) and SciPy cannot read them; use NumPy's "
            "functions or rm.sparse_matmul, or do that outside the step",
            RuntimeWarning,
        )


class Watch:
    """Follows one run of a step, as ``runtime.local.watch``. The step runs as usual.

    Attributes:
        guards: By ``id``, an object and a function that reads the state that the step depends on.
        uploads: By the digest of each host array that the step uploaded, where it did so.
        refusal: The latest error for something that a graph cannot do. The step may have caught it.
        borrowed: The ids of the arguments that stand for plain arrays of the caller's.
    """

    capturing = False
    refusal: str | None = None
    borrowed: Container[int] = ()

    def __init__(self) -> None:
        self.guards: dict[tuple[int, Any], tuple[Any, Callable[[Any], Any]]] = {}
        self.uploads: dict[bytes, str] = {}
        self.recent: list[Any] = []  # See `pending.recent`.
        self.waiting: list[weakref.ref] = []  # See `Holder._waiting`.
        self._rebound: dict[int, tuple[weakref.ref, str]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        runtime.local.watch = self
        try:
            yield
            self._settle()
        finally:
            runtime.local.watch = None

    def _settle(self) -> None:
        """Compute the GPUValues that outlive the step, or a later graph would hold their work."""
        while self.waiting:
            if (value := self.waiting.pop()()) is not None:
                value._settle()

    def outside(self, make: Callable[[], T]) -> T:
        runtime.local.watch = None
        try:
            return make()
        finally:
            runtime.local.watch = self

    def guard(self, owner: Any, read: Callable[[Any], Any]) -> None:
        """Use this graph only while ``read(owner)``, taken before the step, stays the same."""
        self.guards[id(owner), read] = owner, read

    def constant(self, array: np.ndarray) -> Array:
        check_host_array(array)
        digest = hashlib.sha256(array.tobytes()).digest()
        self.uploads[digest] = f"{runtime.user_line()} uses a host array {array.shape}"
        return self.outside(lambda: runtime.upload(array))

    def rebinds(self, value: Any) -> None:
        """Note that ``+=`` or the like has left a value as it was, and given a new one."""
        if id(value) in self.borrowed or (hasattr(value, "_most") and value.ndim):
            self._rebound[id(value)] = weakref.ref(value), runtime.user_line()

    def uses(self, value: object) -> None:
        """Note that the data of a GPUValue is about to be used."""
        self.check_current(value)

    def check_current(self, value: object) -> None:
        """Warn if the value has missed a change that was meant to be made in place."""
        known, line = self._rebound.pop(id(value), (None, ""))
        if known is not None and known() is value:
            warn(
                f"capture: {line} would change an array in place, but here it is read-only, so "
                "its old values are used afterwards; write x = x + y, and use that result",
                RuntimeWarning,
            )

    def made(self, node: Any) -> None:
        """Note a Node that was computed on the device."""

    def owns(self, node: Any) -> bool:
        """Whether a Node's device data is computed by the graph, so does not exist yet."""
        return False

    def reads(self, node: Any) -> None:
        """Note that a Node's device data is about to be used."""
        if node._owners or node._auto_update:
            self.guard(node, _TRAINING_FLAGS)
        self.check_current(node)


class Graph(Watch):
    """A run whose device work is recorded instead of done, and can then be launched many times.

    Attributes:
        each_step: The host's share of the work. The run itself does it for the first launch.
        on_failure: What takes that work back, if the run fails and so is never launched.
        settings: What the host's work reads: a name, a function, and what that gave at the time.
    """

    capturing = True

    def __init__(self) -> None:
        super().__init__()
        self.each_step: list[Callable[[], None]] = []
        self.on_failure: list[Callable[[], None]] = []
        self.settings: list[tuple[str, Callable[[], object], object]] = []
        self._before_launch: Iterable[Callable[[], None]] = ()
        # A CUDA graph keeps no memory alive by itself, and it may outlive this thread.
        self._kept: list[Any] = [runtime.local.resources]
        self._inside: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._from_outside: dict[int, tuple[weakref.ref, str]] = {}
        self._used: dict[int, str] = {}
        self._home = cupy.cuda.get_current_stream()
        self._allocator = cupy.cuda.get_allocator()
        # Nobody else may be given the memory that the graph's intermediate results lie in.
        self._pool = cupy.cuda.MemoryPool(self._borrow(self._kept, self._home, self._allocator))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        stream = cupy.cuda.Stream(non_blocking=True)
        try:
            with super().watching(), cupy.cuda.using_allocator(self._pool.malloc), stream:
                stream.begin_capture()
                try:
                    yield
                    self._settle()
                    self.refuse_carried(())
                except BaseException:
                    with contextlib.suppress(RuntimeError):
                        stream.end_capture()
                    raise
                self._graph = stream.end_capture()
        except BaseException:
            for node in self._inside.values():
                node._device = None  # They were never computed, so reading them must fail.
            for undo in reversed(self.on_failure):
                undo()
            raise

    @staticmethod
    def _borrow(kept: list[Any], home: Any, allocate: Callable) -> Callable[[int], Any]:
        def borrow(size: int) -> Any:
            with home:
                kept.append(allocate(size))
            return kept[-1]

        return borrow

    def outside(self, make: Callable[[], T]) -> T:
        with self._home, cupy.cuda.using_allocator(self._allocator):
            return super().outside(make)

    def constant(self, array: np.ndarray) -> Array:
        self._kept.append(super().constant(array))
        return self._kept[-1]

    def keep(self, owner: object) -> None:
        """Hold on to something whose memory the graph points at."""
        self._kept.append(owner)

    def uses(self, value: object) -> None:
        if id(value) not in self._used:
            self._used[id(value)] = runtime.user_line()

    def made(self, node: Any) -> None:
        self._inside[id(node)] = node

    def reads(self, node: Any) -> None:
        if id(node) in self._inside or id(node) in self._from_outside:
            return
        super().reads(node)
        if node._device is None and not (node._owners or node._auto_update):
            node._upload()
            self._kept.append(node._device)
            self.made(node)
            return
        if hasattr(node, "_forms"):  # A weight's.
            node._forms.in_graph = True
        self.outside(node._end_loans)
        self._kept.append(self.outside(lambda: fusion.force(node._device_value())))
        self._from_outside[id(node)] = weakref.ref(node), runtime.user_line()

    def owns(self, node: Any) -> bool:
        return id(node) in self._inside

    def writes_own_variable(self) -> bool:
        """Whether the step updates a Variable that it made, whose optimizer state would last."""
        return any(self.owns(getattr(work, "__self__", None)) for work in self.each_step)

    def changed_setting(self) -> str | None:
        """A setting that the run changed after using it. A replay would use the new value."""
        return next((name for name, read, value in self.settings if read() != value), None)

    def refuse_carried(self, replaced: Iterable[Any]) -> None:
        """Raise if the step read a value from outside that it then dropped or ``replaced``."""
        ids = set(map(id, replaced))
        read = self._from_outside.items()
        lines = [line for key, (reference, line) in read if reference() is None or key in ids]
        for line in lines + [self._used[key] for key in ids & self._used.keys()]:
            raise ValueError(
                f"capture: {line} uses a Node or GPUValue that an earlier call left behind, "
                "such as recurrent state, which a replay would not carry on; call truncate() in "
                "the step, or pass the state in as an argument and return the new one"
            )

    def launch(self) -> None:
        for work in self._before_launch:
            work()
        self._before_launch = self.each_step
        self._graph.launch(cupy.cuda.get_current_stream())

    def set_free(self) -> None:
        """After the first launch, move the Nodes that the user kept out of the graph's memory."""
        for node in list(self._inside.values()):
            node.detach_graph()
            if node._host is None and node._device is not None:
                node._device = fusion.copy(node._device)
        self._inside.clear()


def copy_into(target: CupyArray, source: Array) -> None:
    """``target[...] = source`` for a dense target, with as little host time as can be."""
    if fusion.is_waiting(source):
        fusion.write(target, source)
        return
    source = fusion.force(source)
    if source.strides == target.strides and source.dtype == target.dtype:
        target.data.copy_from_device_async(source.data, target.nbytes)
    elif is_inexact(target.dtype):
        fusion.write(target, source)
    else:
        target[...] = source
