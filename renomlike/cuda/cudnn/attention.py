"""cuDNN's fused attention, through NVIDIA's frontend package, on the arrays of `cuda.attention`.

`forward` and `backward` return False, having done nothing, for a problem that cuDNN refuses.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import config
from .. import fusion, layout, runtime
from ..attention import Weighting
from ..runtime import Array, cupy
from . import library

_MOST_PLANS = 256
_FORWARD = "q", "k", "v", "o", "stats"
_BACKWARD = *_FORWARD, "dO", "dQ", "dK", "dV"
_LENGTHS = "seq_len_q", "seq_len_kv"


@functools.cache
def _frontend() -> Any:
    """The package, or None if it is not installed or does not load."""
    for name in ("cudnn", "cudart"):  # It opens them by bare name, which misses NVIDIA's wheels.
        with contextlib.suppress(RuntimeError):
            runtime.load_library(name)
    try:
        return importlib.import_module("cudnn")
    except ModuleNotFoundError:
        return None
    except (ImportError, OSError, RuntimeError) as error:
        message = f"attention: running without nvidia-cudnn-frontend, which did not load: {error}"
        warnings.warn(message, stacklevel=2)
        return None


@runtime.per_device
def _handle() -> Any:
    # The frontend may have opened another copy of cuDNN than we did, so it makes its own handle.
    return runtime.lasting(_frontend().create_handle)


@runtime.per_device
def _plans() -> dict[Any, Any]:
    return {}


def accepts(q: Array, k: Array, v: Array, how: Weighting) -> bool:
    """Whether cuDNN is worth asking. Its backward pass adds in no fixed order."""
    return (
        q.itemsize == 2
        and how.mask is None
        and not config.deterministic
        and q.shape[3] % 8 == v.shape[3] % 8 == 0
        and library.accepts(q, k, v)
        and _frontend() is not None
    )


def _describe(arrays: dict[str, Array], how: Weighting) -> Any:
    """The frontend's graph. Each array's id is its position, from 1."""
    cudnn = _frontend()
    kinds = cudnn.data_type
    types = {
        "float16": kinds.HALF,
        "bfloat16": kinds.BFLOAT16,
        "float32": kinds.FLOAT,
        "int32": kinds.INT32,
    }
    # The compiled class, because its Python wrapper adds to the host time of every call.
    graph = cudnn._pybind_module.backend_graph(
        io_data_type=types[arrays["q"].dtype.name],
        intermediate_data_type=kinds.FLOAT,
        compute_data_type=kinds.FLOAT,
        handle=_handle().backend_handle,
    )
    specs: dict[str, dict[str, Any]] = {
        name: {
            "dim": list(array.shape),
            "stride": [stride // array.itemsize for stride in array.strides],
            "data_type": types[array.dtype.name],
            "uid": uid,
        }
        for uid, (name, array) in enumerate(arrays.items(), 1)
    }
    is_forward = "dO" not in arrays
    outputs = [specs.pop(name) for name in (_FORWARD[-2:] if is_forward else _BACKWARD[-3:])]
    call = functools.partial(graph.sdpa, generate_stats=True) if is_forward else graph.sdpa_backward
    results = call(
        **{name: graph.tensor(name=name, **spec) for name, spec in specs.items()},
        attn_scale=how.scale,
        use_causal_mask=how.causal,
        use_padding_mask=how.lengths is not None,
    )
    for result, spec in zip(results, outputs, strict=True):
        result.set_output(True).set_dim(spec["dim"]).set_stride(spec["stride"])
        result.set_uid(spec["uid"])
        result.set_data_type(spec["data_type"])
    return graph


def _build(arrays: dict[str, Array], how: Weighting) -> tuple[Any, int]:
    """The graph, or None if it is refused, and its bytes of workspace."""
    cudnn = _frontend()
    try:
        graph = _describe(arrays, how)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError:
        return None, 0
    except RuntimeError as error:
        warnings.warn(f"attention: running without cuDNN, which failed: {error}", stacklevel=2)
        return None, 0
    return graph, graph.get_workspace_size()


def _run(names: tuple[str, ...], arrays: Sequence[Array], how: Weighting) -> bool:
    if how.lengths is not None:
        # cuDNN leaves the result for no keys undefined: give it one key, and see `_blank_empty`.
        keys = cupy.maximum(how.lengths, 1).reshape(-1, 1, 1, 1)
        queries = cupy.full(keys.shape, arrays[0].shape[2], np.int32)
        names, arrays = names + _LENGTHS, (*arrays, queries, keys)
    shapes = arrays[0].shape, arrays[2].shape
    key = *shapes, arrays[0].dtype, how.scale, how.causal, *[array.strides for array in arrays]
    plans = _plans()
    plan = plans.get(key)
    if plan is None:
        if len(plans) >= _MOST_PLANS:  # A captured graph may point into any of them: keep all.
            return False
        named = dict(zip(names, arrays, strict=True))
        plan = plans[key] = runtime.lasting(lambda: _build(named, how))
    graph, size = plan
    if graph is None or size > config.workspace_limit:
        return False
    handle, workspace = _handle(), cupy.cuda.alloc(max(size, 16))
    _frontend().set_stream(handle, runtime.stream())
    pointers = {uid: array.data.ptr for uid, array in enumerate(arrays, 1)}
    graph._execute(pointers, workspace.ptr, handle.backend_handle)
    return True


def _blank_empty(array: Array, lengths: Array) -> Array:
    """A pending copy with zeros for the samples that have no keys."""
    operands = array, lengths.reshape(-1, 1, 1, 1)
    return fusion.defer("{1} > 0 ? {0} : T(0)", operands, array.shape, array.dtype)


def forward(qkv: Sequence[Array], y: Array, log_sums: Array, how: Weighting) -> bool:
    """Fill ``y``, and ``log_sums`` with the log-sum-exp of each query's scores."""
    raw = (
        y if how.lengths is None else layout.empty(cupy, y.shape, y.dtype, fusion.natural_order(y))
    )
    if not _run(_FORWARD, (*qkv, raw, log_sums), how):
        return False
    if raw is not y:
        fusion.assign(y, _blank_empty(raw, how.lengths))
    return True


def backward(
    qkv: Sequence[Array], y: Array, log_sums: Array, dy: Array, out: Sequence[Array], how: Weighting
) -> bool:
    """Fill ``out`` with the gradients of q, k and v."""
    if how.lengths is not None:
        dy = fusion.dense(_blank_empty(dy, how.lengths), fusion.natural_order(y))
        for gradient in out[1:]:  # cuDNN need not write to the rows of padding.
            gradient.view(np.uint16).fill(0)
    return _run(_BACKWARD, (*qkv, y, log_sums, dy, *out), how)
