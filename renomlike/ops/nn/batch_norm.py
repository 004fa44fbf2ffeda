"""Batch norm. The shape of w says which axes the statistics are taken over."""

from types import ModuleType
from typing import Any

from ...base.geometry import matrix
from ...base.types import Array, Thunks
from ...core import Variable
from ...cpu import fused
from ...cuda.cudnn import Handle
from ...cuda.kernels import batch_norm as kernels
from ...cuda.types import Value
from .cudnn_op import CudnnOp, FromCudnn
from .moments import Moments, normalized
from .norm import Normalization, Standardization

Running = tuple[Variable, ...] | None
"""The running mean and variance to move, shaped like w and of its type."""


class _ByColumn(Normalization, CudnnOp):
    @staticmethod
    def _settings(inputs: tuple, options: dict[str, object]) -> tuple:
        return inputs[1].shape


class BatchNorm(_ByColumn, Standardization):
    """Normalising a batch that is not empty by its own statistics."""

    _in_trials = {"running": None}

    @staticmethod
    def _moments(x: Array, w: Array, epsilon: float, running: Running, momentum: float) -> Moments:
        return Moments(x, matrix(x.shape, w.shape).axes, epsilon)

    @classmethod
    def _oper_cpu(cls, x: Array, w: Array, b: Array, **options: Any) -> tuple[Array, Moments]:
        y, moments = super()._oper_cpu(x, w, b, **options)
        if options["running"] is not None:
            share, unbiased = options["momentum"], moments.count / (moments.count - 1)
            values = moments.mean, moments.variance * unbiased
            for variable, value in zip(options["running"], values, strict=True):
                variable._overwrite((1 - share) * variable._host_value() + share * value)
        return y, moments

    @staticmethod
    def _cudnn_forward(
        handle: Handle,
        x: Value,
        w: Value,
        b: Value,
        epsilon: float,
        running: Running,
        momentum: float,
    ) -> tuple[Value, FromCudnn]:
        y, *statistics = handle._batch_norm_forward(x, w, b, epsilon, _writable(running), momentum)
        return y, FromCudnn(statistics)

    @staticmethod
    def _cudnn_backward(
        handle: Handle,
        dy: Value,
        kept: FromCudnn,
        y: Value,
        x: Value,
        w: Value,
        b: Value,
        **how: object,
    ) -> tuple[Value, ...]:
        return handle.batch_norm_backward(dy, x, w, *kept, how["epsilon"])

    @staticmethod
    def _own_forward(
        x: Value, w: Value, b: Value, epsilon: float, running: Running, momentum: float
    ) -> tuple[Value, Any]:
        saved = kernels.measure(x, w, b, epsilon, _writable(running), momentum)
        return kernels.normalized(x, saved), saved

    @staticmethod
    def _own_backward(
        dy: Value, kept: Any, y: Value, x: Value, w: Value, b: Value, **how: object
    ) -> tuple[Value, ...]:
        saved = kernels.scaled(w, None, *kept) if type(kept) is FromCudnn else kept
        return kernels.gradients(dy, x, saved, True)


def _writable(running: Running) -> list[Array] | None:
    return None if running is None else [variable._begin_device_write() for variable in running]


class FixedNorm(_ByColumn):
    """Normalising a batch that is not empty by a constant mean and variance."""

    reads = ("x", "w", "mean", "variance")

    @staticmethod
    def forward(
        xp: ModuleType, x: Array, w: Array, b: Array, mean: Array, variance: Array, epsilon: float
    ) -> Array:
        return fused.evaluate(normalized, x, mean, w / xp.sqrt(variance + epsilon), None, b)

    @staticmethod
    def gradients(
        xp: ModuleType,
        dy: Array,
        y: Array,
        x: Array,
        w: Array,
        b: Array,
        mean: Array,
        variance: Array,
        epsilon: float,
    ) -> Thunks:
        inverse = 1 / xp.sqrt(variance + epsilon)
        return (lambda: dy * (w * inverse)), (lambda: dy * (x - mean) * inverse), (lambda: dy)

    @staticmethod
    def _cudnn_forward(handle: Handle, *inputs: Value, epsilon: float) -> tuple[Value, FromCudnn]:
        return handle.batch_norm_inference(*inputs, epsilon), FromCudnn()

    @classmethod
    def _cudnn_backward(cls, handle: Handle, *values: Any, epsilon: float) -> tuple[Value, ...]:
        return cls._own_backward(*values, epsilon=epsilon)  # cuDNN has no such pass.

    @staticmethod
    def _own_forward(
        x: Value, w: Value, b: Value, mean: Value, variance: Value, epsilon: float
    ) -> tuple[Value, Any]:
        saved = kernels.given(w, b, mean, variance, epsilon)
        return kernels.normalized(x, saved), saved

    @staticmethod
    def _own_backward(
        dy: Value, kept: Any, y: Value, x: Value, w: Value, b: Value, *fixed: Value, epsilon: float
    ) -> tuple[Value, ...]:
        mean, variance = fixed
        saved = kernels.given(w, None, mean, variance, epsilon) if type(kept) is FromCudnn else kept
        return kernels.gradients(dy, x, saved, False)
