"""cuDNN's backend API: from a convolution's shapes to plans that run it."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ... import config
from ...base import layout
from ...base.geometry import Geometry, Result
from ...base.layout import Shape
from .. import runtime
from ..lowering import fusion
from ..lowering.pending import Buffer, Form, form
from ..runtime import autotune, cache, cupy
from ..runtime.binding import Binding, LibraryError, Refused
from ..types import Value
from .library import check_size, data_type

api = Binding(
    "cudnn",
    {
        "cudnnBackendCreateDescriptor": "ip",
        "cudnnBackendDestroyDescriptor": "p",
        "cudnnBackendSetAttribute": "piilp",
        "cudnnBackendGetAttribute": "piilpp",
        "cudnnBackendFinalize": "p",
        "cudnnBackendExecute": "ppp",
    },
    {
        "CUDNN_CROSS_CORRELATION": 1,
        "CUDNN_HEUR_MODE_A": 3,
        "CUDNN_HEUR_MODE_FALLBACK": 2,
        "CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION": 0,
        "CUDNN_NUMERICAL_NOTE_TENSOR_CORE": 0,
        "CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS": 1,
        "CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC": 4,
        "CUDNN_TYPE_HANDLE": 0,
        "CUDNN_TYPE_DATA_TYPE": 1,
        "CUDNN_TYPE_INT64": 3,
        "CUDNN_TYPE_FLOAT": 4,
        "CUDNN_TYPE_DOUBLE": 5,
        "CUDNN_TYPE_VOID_PTR": 6,
        "CUDNN_TYPE_CONVOLUTION_MODE": 7,
        "CUDNN_TYPE_HEUR_MODE": 8,
        "CUDNN_TYPE_KNOB_TYPE": 9,
        "CUDNN_TYPE_NUMERICAL_NOTE": 11,
        "CUDNN_TYPE_BACKEND_DESCRIPTOR": 15,
        "CUDNN_TYPE_BEHAVIOR_NOTE": 19,
        "CUDNN_TYPE_CHAR": 24,
        "CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR": 1,
        "CUDNN_BACKEND_ENGINE_DESCRIPTOR": 2,
        "CUDNN_BACKEND_ENGINECFG_DESCRIPTOR": 3,
        "CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR": 4,
        "CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR": 5,
        "CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR": 7,
        "CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR": 10,
        "CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR": 11,
        "CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR": 12,
        "CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR": 15,
        "CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR": 16,
        "CUDNN_BACKEND_TENSOR_DESCRIPTOR": 17,
        "CUDNN_ATTR_CONVOLUTION_COMP_TYPE": 100,
        "CUDNN_ATTR_CONVOLUTION_CONV_MODE": 101,
        "CUDNN_ATTR_CONVOLUTION_DILATIONS": 102,
        "CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES": 103,
        "CUDNN_ATTR_CONVOLUTION_POST_PADDINGS": 104,
        "CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS": 105,
        "CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS": 106,
        "CUDNN_ATTR_ENGINEHEUR_MODE": 200,
        "CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH": 201,
        "CUDNN_ATTR_ENGINEHEUR_RESULTS": 202,
        "CUDNN_ATTR_ENGINECFG_ENGINE": 300,
        "CUDNN_ATTR_ENGINECFG_KNOB_CHOICES": 302,
        "CUDNN_ATTR_EXECUTION_PLAN_HANDLE": 400,
        "CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG": 401,
        "CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE": 402,
        "CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION": 405,
        "CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE": 600,
        "CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE": 601,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA": 700,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA": 701,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC": 702,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W": 703,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X": 704,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y": 705,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA": 706,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA": 707,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC": 708,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W": 709,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX": 710,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY": 711,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA": 712,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA": 713,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC": 714,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW": 715,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X": 716,
        "CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY": 717,
        "CUDNN_ATTR_OPERATIONGRAPH_HANDLE": 800,
        "CUDNN_ATTR_OPERATIONGRAPH_OPS": 801,
        "CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT": 900,
        "CUDNN_ATTR_TENSOR_DATA_TYPE": 901,
        "CUDNN_ATTR_TENSOR_DIMENSIONS": 902,
        "CUDNN_ATTR_TENSOR_STRIDES": 903,
        "CUDNN_ATTR_TENSOR_UNIQUE_ID": 906,
        "CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS": 1000,
        "CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS": 1001,
        "CUDNN_ATTR_VARIANT_PACK_WORKSPACE": 1003,
        "CUDNN_ATTR_ENGINE_OPERATION_GRAPH": 1300,
        "CUDNN_ATTR_ENGINE_GLOBAL_INDEX": 1301,
        "CUDNN_ATTR_ENGINE_NUMERICAL_NOTE": 1303,
        "CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE": 1305,
    },
)

_ELEMENTS: dict[str, Any] = {
    "INT64": ctypes.c_int64,
    "FLOAT": ctypes.c_float,
    "DOUBLE": ctypes.c_double,
    "HANDLE": ctypes.c_void_p,
    "BACKEND_DESCRIPTOR": ctypes.c_void_p,
}  # The rest are enumerations.

# For each pass: its descriptor, the prefix of its attributes, and its names for x, w and y.
_OPERATIONS = {
    "y": ("FORWARD", "FORWARD", ("X", "W", "Y")),
    "x": ("BACKWARD_DATA", "BWD_DATA", ("DX", "W", "DY")),
    "w": ("BACKWARD_FILTER", "BWD_FILTER", ("X", "DW", "DY")),
}
# The ids of a pass's two operands and its result.
_IDS = {"y": b"xwy", "x": b"ywx", "w": b"xyw"}
_Addresses = ctypes.c_void_p * 4  # Those three, then the workspace.
_MOST_NOTES = 32
_MOST_KNOBS = 48
_MOST_PACKS = 12


class Descriptor:
    """A backend descriptor. It keeps those that it refers to alive, and is destroyed with us."""

    def __init__(self, kind: str, prefix: str | None = None) -> None:
        pointer = ctypes.c_void_p()
        code = api.constants[f"CUDNN_BACKEND_{kind}_DESCRIPTOR"]
        api.cudnnBackendCreateDescriptor(code, ctypes.byref(pointer))
        self.pointer = pointer.value
        self.needs: list[Descriptor] = []
        self._prefix = f"CUDNN_ATTR_{prefix or kind}_"
        weakref.finalize(self, api.cudnnBackendDestroyDescriptor, self.pointer).atexit = False

    def _codes(self, name: str, kind: str) -> tuple[Any, int, int]:
        return self.pointer, api.constants[self._prefix + name], api.constants[f"CUDNN_TYPE_{kind}"]

    def set(self, name: str, kind: str, *values: Any) -> None:
        elements = (_ELEMENTS.get(kind, ctypes.c_int) * len(values))(*values)
        api.cudnnBackendSetAttribute(*self._codes(name, kind), len(values), elements)

    def link(self, name: str, *others: "Descriptor") -> None:
        self.needs += others
        self.set(name, "BACKEND_DESCRIPTOR", *(other.pointer for other in others))

    def finalize(self) -> "Descriptor":
        api.cudnnBackendFinalize(self.pointer)
        return self

    def _read(self, name: str, kind: str, elements: Any) -> int:
        count, room = ctypes.c_int64(), 0 if elements is None else len(elements)
        api.cudnnBackendGetAttribute(*self._codes(name, kind), room, ctypes.byref(count), elements)
        return count.value

    def get(self, name: str, kind: str, most: int = 1) -> list[int]:
        elements = (_ELEMENTS.get(kind, ctypes.c_int) * most)()
        return elements[: self._read(name, kind, elements)]

    def text(self, name: str) -> bytes:
        characters = ctypes.create_string_buffer(self._read(name, "CHAR", None))
        self._read(name, "CHAR", characters)
        return characters.raw

    def set_text(self, name: str, text: bytes) -> None:
        api.cudnnBackendSetAttribute(*self._codes(name, "CHAR"), len(text), text)

    def children(self, name: str, kind: str, count: int | None = None) -> list["Descriptor"]:
        """An attribute made of descriptors, which the caller must create for cuDNN to fill."""
        count = self._read(name, "BACKEND_DESCRIPTOR", None) if count is None else count
        if not count:
            return []
        children = [Descriptor(kind) for _ in range(count)]
        for child in children:
            child.needs.append(self)
        pointers = (ctypes.c_void_p * count)(*(child.pointer for child in children))
        return children[: self._read(name, "BACKEND_DESCRIPTOR", pointers)]


def _execution_plan(handle: int, engine: Descriptor, file: Path | None) -> Descriptor:
    """``file`` keeps it from one process to the next, for an engine that compiles."""
    plan = Descriptor("EXECUTION_PLAN")
    plan.set("HANDLE", "HANDLE", handle)
    if file and (saved := cache.load(file)):
        try:
            plan.set_text("JSON_REPRESENTATION", saved)
            return plan.finalize()
        except LibraryError:
            return _execution_plan(handle, engine, None)
    plan.link("ENGINE_CONFIG", engine)
    runtime.lasting(plan.finalize)
    if file:
        with contextlib.suppress(Refused):
            cache.save(file, plan.text("JSON_REPRESENTATION"))
    return plan


def _name(configured: Descriptor) -> str:
    """The engine's number and the settings of its knobs, for `named_plan`."""
    (engine,) = configured.children("ENGINE", "ENGINE", 1)
    words = ["engine", *map(str, engine.get("GLOBAL_INDEX", "INT64"))]
    for knob in configured.children("KNOB_CHOICES", "KNOB_CHOICE", _MOST_KNOBS):
        (kind,), (value,) = knob.get("KNOB_TYPE", "KNOB_TYPE"), knob.get("KNOB_VALUE", "INT64")
        words.append(f"{kind}={value}")
    return " ".join(words)


class Plan:
    """One engine's way to run one pass; a `Method`.

    Attributes:
        workspace: The bytes of scratch memory that each call takes from the pool.
        output: The layout of its result.
    """

    def __init__(
        self, handle: int, engine: Descriptor, result: Result, output: Form, file: Path | None
    ) -> None:
        self._engine, self._plan = engine, _execution_plan(handle, engine, file)
        (self.workspace,) = self._plan.get("WORKSPACE_SIZE", "INT64")
        self.output = output
        self._handle, self._ids = handle, (ctypes.c_int64 * 3)(*_IDS[result])
        self._packs: dict[tuple[int, ...], Any] = {}
        weakref.finalize(self, _destroy, self._packs.values()).atexit = False

    @property
    def name(self) -> str:
        return _name(self._engine)

    def __call__(self, a: Value, b: Value) -> Value:
        order = self.output.order
        a, b, out = fusion.buffer(a, order), fusion.buffer(b, order), Buffer(self.output)
        scratch = cupy.cuda.alloc(self.workspace)
        self.execute(a.memory, b.memory, out.memory, scratch)
        return out.array

    def execute(self, a: Any, b: Any, out: Any, scratch: Any) -> None:
        """Run on the memory of the two operands, the result and the workspace."""
        pointers = a.ptr, b.ptr, out.ptr, scratch.ptr
        # The pool often hands out the same addresses again, so recent packs are worth keeping.
        pack = self._packs.get(pointers) or self._pack(pointers)
        api.cudnnBackendExecute(self._handle, self._plan.pointer, pack)

    def _pack(self, pointers: tuple[int, ...]) -> Any:
        """The descriptor of one call's addresses. Any step may need one, so it is made bare."""
        if len(self._packs) >= _MOST_PACKS:
            api.cudnnBackendDestroyDescriptor(self._packs.pop(next(iter(self._packs))))
        pack, addresses = ctypes.c_void_p(), _Addresses(*pointers)
        api.cudnnBackendCreateDescriptor(
            api.CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, ctypes.byref(pack)
        )
        put, address = api.cudnnBackendSetAttribute, api.CUDNN_TYPE_VOID_PTR
        workspace = ctypes.byref(addresses, 3 * ctypes.sizeof(ctypes.c_void_p))
        put(pack, api.CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, address, 3, addresses)
        put(pack, api.CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, api.CUDNN_TYPE_INT64, 3, self._ids)
        put(pack, api.CUDNN_ATTR_VARIANT_PACK_WORKSPACE, address, 1, workspace)
        api.cudnnBackendFinalize(pack)
        self._packs[pointers] = pack.value
        return pack


def _destroy(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        api.cudnnBackendDestroyDescriptor(descriptor)


def _tensor(name: str, shape: Shape, dtype: np.dtype) -> Descriptor:
    check_size(shape)
    shape = shape if len(shape) > 3 else (*shape[:2], 1, shape[2])
    tensor = Descriptor("TENSOR")
    tensor.set("DATA_TYPE", "DATA_TYPE", data_type(dtype))
    tensor.set("DIMENSIONS", "INT64", *shape)
    tensor.set("STRIDES", "INT64", *layout.dense_strides(shape, layout.channels_last(len(shape))))
    tensor.set("UNIQUE_ID", "INT64", ord(name))
    tensor.set("BYTE_ALIGNMENT", "INT64", 16)
    return tensor.finalize()


def _convolution(geometry: Geometry, compute: np.dtype) -> Descriptor:
    axes = zip(geometry.reach, geometry.x[2:], geometry.padding, strict=True)
    after = [max(reach - n - p, p) for reach, n, p in axes]
    extra = int(geometry.rank == 1)  # cuDNN needs two spatial axes.
    convolution = Descriptor("CONVOLUTION")
    convolution.set("COMP_TYPE", "DATA_TYPE", data_type(compute))
    convolution.set("CONV_MODE", "CONVOLUTION_MODE", api.CUDNN_CROSS_CORRELATION)
    convolution.set("SPATIAL_DIMS", "INT64", geometry.rank + extra)
    convolution.set("PRE_PADDINGS", "INT64", *[0] * extra, *geometry.padding)
    convolution.set("POST_PADDINGS", "INT64", *[0] * extra, *after)
    convolution.set("DILATIONS", "INT64", *[1] * extra, *geometry.dilation)
    convolution.set("FILTER_STRIDES", "INT64", *[1] * extra, *geometry.stride)
    return convolution.finalize()


def _graph(handle: int, result: Result, geometry: Geometry, dtype: np.dtype) -> Descriptor:
    if geometry.rank > 3:
        raise Refused(f"convolution: cuDNN takes at most 3 spatial axes, and x is {geometry.x}")
    kind, prefix, names = _OPERATIONS[result]
    compute, scale = (np.float64, "DOUBLE") if dtype.itemsize == 8 else (np.float32, "FLOAT")
    operation = Descriptor(f"OPERATION_CONVOLUTION_{kind}", f"OPERATION_CONVOLUTION_{prefix}")
    for name, role in zip(names, "xwy", strict=True):
        operation.link(name, _tensor(role, getattr(geometry, role), dtype))
    operation.link("CONV_DESC", _convolution(geometry, np.dtype(compute)))
    operation.set("ALPHA", scale, 1)
    operation.set("BETA", scale, 0)
    graph = Descriptor("OPERATIONGRAPH")
    graph.link("OPS", operation.finalize())
    graph.set("HANDLE", "HANDLE", handle)
    return graph.finalize()


def _suggestions(graph: Descriptor, mode: int) -> Sequence[Descriptor]:
    heuristic = Descriptor("ENGINEHEUR")
    heuristic.link("OPERATION_GRAPH", graph)
    heuristic.set("MODE", "HEUR_MODE", mode)
    try:
        return heuristic.finalize().children("RESULTS", "ENGINECFG")
    except Refused:
        return ()


def _is_allowed(suggestion: Descriptor, dtype: np.dtype) -> bool:
    unwanted = {api.CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}
    if config.deterministic:
        unwanted.add(api.CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC)
    if dtype.itemsize == 4 and config.tf32 is False:
        unwanted.add(api.CUDNN_NUMERICAL_NOTE_TENSOR_CORE)
    (engine,) = suggestion.children("ENGINE", "ENGINE", 1)
    return unwanted.isdisjoint(engine.get("NUMERICAL_NOTE", "NUMERICAL_NOTE", _MOST_NOTES))


def _compiles(configured: Descriptor) -> bool:
    (engine,) = configured.children("ENGINE", "ENGINE", 1)
    behaviour = engine.get("BEHAVIOR_NOTE", "BEHAVIOR_NOTE", _MOST_NOTES)
    return api.CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION in behaviour


def _plan(
    handle: int, engine: Descriptor, result: Result, geometry: Geometry, dtype: np.dtype
) -> Plan:
    output = form(getattr(geometry, result), dtype, layout.channels_last(len(geometry.x)), (), 0)
    if _is_allowed(engine, dtype):
        key = result, geometry, dtype.name
        file = autotune.plan_file(*key, _name(engine)) if _compiles(engine) else None
        plan = Plan(handle, engine, result, output, file)
        if plan.workspace <= config.workspace_limit:
            return plan
    raise Refused("convolution: the settings rule this engine out")


def plans(
    handle: int, result: Result, geometry: Geometry, dtype: np.dtype, may_compile: bool = False
) -> Iterator[Plan]:
    """The plans that the settings allow, cuDNN's favourite first.

    An engine that compiles its kernel takes up to a second for each shape, so one is tried at most.
    """
    graph = _graph(handle, result, geometry, dtype)
    for mode in (api.CUDNN_HEUR_MODE_A, api.CUDNN_HEUR_MODE_FALLBACK):
        for suggestion in _suggestions(graph, mode):
            compiles = _compiles(suggestion)
            if may_compile or not compiles:
                with contextlib.suppress(Refused):  # Heuristics also suggest engines that decline.
                    plan = _plan(handle, suggestion, result, geometry, dtype)
                    may_compile = may_compile and not compiles
                    yield plan


def named_plan(handle: int, result: Result, geometry: Geometry, dtype: np.dtype, name: str) -> Plan:
    """The plan of this name, which may have been found for other sizes. It asks no heuristics."""
    _, number, *settings = name.split()
    engine, configured, knobs = Descriptor("ENGINE"), Descriptor("ENGINECFG"), []
    engine.link("OPERATION_GRAPH", _graph(handle, result, geometry, dtype))
    engine.set("GLOBAL_INDEX", "INT64", int(number))
    configured.link("ENGINE", engine.finalize())
    for setting in settings:
        knob, (kind, value) = Descriptor("KNOB_CHOICE"), map(int, setting.split("="))
        knob.set("KNOB_TYPE", "KNOB_TYPE", kind)
        knob.set("KNOB_VALUE", "INT64", value)
        knobs.append(knob.finalize())
    if knobs:
        configured.link("KNOB_CHOICES", *knobs)
    return _plan(handle, configured.finalize(), result, geometry, dtype)
