"""cuDNN's fused attention, through NVIDIA's frontend package, called like `kernels.attention`.

`forward` and `backward` return False, having done nothing, for a problem that cuDNN refuses, or
whose shape is not worth compiling for yet.
"""

import contextlib
import functools
import importlib
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import config
from ...base import layout
from ...base.types import Memory
from ...base.weighting import Weighting
from .. import runtime
from ..kernels import attention as fused
from ..kernels.attention import Place, Problem
from ..lowering.pending import Buffer, Pending
from ..runtime import autotune, cache, cupy, habits, replay

_MOST_PLANS = 256
_LOSS = 2e-14  # About how many seconds more our kernel takes for a score, per unit of depth.
_LARGEST = 2**31 - 1
_ADDRESS = operator.attrgetter("ptr")
_FORWARD = "q", "k", "v", "o", "stats"
_BACKWARD = *_FORWARD, "dO", "dQ", "dK", "dV"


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


def accepts(problem: Problem, how: Weighting) -> bool:
    """Whether cuDNN is worth asking.

    Its backward pass adds in no fixed order, and it lets a NaN in hidden values through.
    """
    return (
        problem.dtype.itemsize == 2
        and problem.scores[2] > 1
        and how.mask is how.lengths is how.window is how.seed is None
        and how.causal != "end"
        and config.use_cudnn
        and not config.deterministic
        and problem.depth_unit % 8 == 0
        and not problem.is_empty
        and _frontend() is not None
    )


def _tensors(names: Sequence[str], problem: Problem) -> dict[str, tuple[Place, str]]:
    """The place and type of each array, in the order in which they are passed."""
    q, k, v, y, *gradients = [(place, problem.dtype.name) for place in problem.places]
    sums = Place(problem.sums.shape, layout.dense_strides(problem.sums.shape, layout.row_major(4)))
    return dict(zip(names, (q, k, v, y, (sums, "float32"), y, *gradients), strict=False))


def _new_graph(**types: object) -> Any:
    # The compiled class, because its Python wrapper adds to the host time of every call.
    return _frontend()._pybind_module.backend_graph(handle=_handle().backend_handle, **types)


def _describe(tensors: dict[str, tuple[Place, str]], how: Weighting) -> Any:
    """The frontend's graph. Each array's id is its position, from 1."""
    cudnn = _frontend()
    kinds = cudnn.data_type
    types = {"float16": kinds.HALF, "bfloat16": kinds.BFLOAT16, "float32": kinds.FLOAT}
    graph = _new_graph(
        io_data_type=types[tensors["q"][1]],
        intermediate_data_type=kinds.FLOAT,
        compute_data_type=kinds.FLOAT,
    )
    specs: dict[str, dict[str, Any]] = {
        name: {
            "dim": list(place.shape),
            "stride": list(place.strides),
            "data_type": types[dtype],
            "uid": uid,
        }
        for uid, (name, (place, dtype)) in enumerate(tensors.items(), 1)
    }
    is_forward = "dO" not in tensors
    outputs = [specs.pop(name) for name in (_FORWARD[-2:] if is_forward else _BACKWARD[-3:])]
    call = functools.partial(graph.sdpa, generate_stats=True) if is_forward else graph.sdpa_backward
    results = call(
        **{name: graph.tensor(name=name, **spec) for name, spec in specs.items()},
        attn_scale=how.scale,
        use_causal_mask=how.causal,
    )
    for result, spec in zip(results, outputs, strict=True):
        result.set_output(True).set_dim(spec["dim"]).set_stride(spec["stride"])
        result.set_uid(spec["uid"])
        result.set_data_type(spec["data_type"])
    return graph


def _build(tensors: dict[str, tuple[Place, str]], how: Weighting) -> Any:
    """The graph, or None if it is refused."""
    cudnn = _frontend()
    if any(place.shape[0] * place.strides[0] > _LARGEST for place, _ in tensors.values()):
        return None
    file = autotune.plan_file(cudnn.__version__, tensors, how.scale, how.causal)
    if saved := cache.load(file):
        with contextlib.suppress(RuntimeError, cudnn.cudnnGraphNotSupportedError):
            graph = _new_graph()
            graph.deserialize(_handle().backend_handle, list(saved))
            return graph
    try:
        graph = _describe(tensors, how)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        graph.build_plans()
        cache.save(file, bytes(graph.serialize()))
    except cudnn.cudnnGraphNotSupportedError:
        return None
    except RuntimeError as error:
        warnings.warn(f"attention: running without cuDNN, which failed: {error}", stacklevel=2)
        return None
    return graph


def _is_worth_a_plan(problem: Problem, how: Weighting, arrays: int) -> bool:
    if len(_plans()) >= _MOST_PLANS:  # A captured graph may point into any of them: keep all.
        return False
    kind = "attention", problem.scores[1], problem.depth, problem.dtype, how.causal, arrays
    loss = _LOSS * math.prod(problem.scores) * problem.depth
    return habits.is_worth_compiling(kind, problem.name, loss) or not fused.accepts(problem)


class _Plan(NamedTuple):
    """``graph`` is None if cuDNN refused. ``offsets`` are those of the arrays in their memory."""

    graph: Any
    workspace: int
    offsets: list[int]

    def execute(self, addresses: Sequence[int], scratch: int) -> None:
        handle, pointers = _handle(), map(operator.add, addresses, self.offsets)
        _frontend().set_stream(handle, runtime.stream())
        self.graph._execute(dict(enumerate(pointers, 1)), scratch, handle.backend_handle)


def _run(names: Sequence[str], problem: Problem, how: Weighting, *memory: Memory) -> bool:
    plans, key = _plans(), (problem.name, len(names), how.scale, how.causal)
    plan = plans.get(key)
    if plan is None:
        if not _is_worth_a_plan(problem, how, len(names)):
            return False
        tensors = _tensors(names, problem)
        offsets = [place.offset * problem.dtype.itemsize for place, _ in tensors.values()]
        graph = runtime.lasting(lambda: _build(tensors, how))
        size = 0 if graph is None else graph.get_workspace_size()
        plan = plans[key] = _Plan(graph, size, offsets)
    if plan.graph is None or plan.workspace > config.workspace_limit:
        return False
    addresses, scratch = tuple(map(_ADDRESS, memory)), cupy.cuda.alloc(max(plan.workspace, 16))
    replay.run((plan.graph, addresses, scratch.ptr), plan.execute, addresses, scratch.ptr)
    return True


def forward(
    problem: Problem, how: Weighting, qkv: Sequence[Memory], y: Pending, log_sums: Buffer
) -> bool:
    """Fill ``y``, and ``log_sums`` with the log-sum-exp of each query's scores."""
    return _run(_FORWARD, problem, how, *qkv, y.memory, log_sums.memory)


def backward(
    problem: Problem,
    how: Weighting,
    qkv: Sequence[Memory],
    y: Pending,
    log_sums: Buffer,
    dy: Pending,
    out: Sequence[Buffer],
) -> bool:
    """Fill ``out`` with the gradients of q, k and v."""
    return _run(_BACKWARD, problem, how, *qkv, *[x.memory for x in (y, log_sums, dy, *out)])
