"""Batch norm. The shape of w says which axes the statistics are taken over."""

from typing import Any

from ...base.geometry import matrix
from ...base.types import Array
from ...core import Variable
from ...core.grads import Grads
from ...cpu.batch_norm import Batch
from ...cuda.cudnn import cudnn_handler
from ...cuda.cudnn.library import accepts
from ...cuda.kernels import batch_norm as kernels
from ...cuda.runtime.binding import LibraryError
from .norm import Normalization, normalization_gradients

Running = tuple[Variable, ...] | None
"""The running mean and variance to move, shaped like w and of its type."""


class BatchNorm(Normalization):
    """Normalising a batch that is not empty by its own statistics."""

    reads = ("x", "w")

    @staticmethod
    def gradients(
        xp: Any, dy: Array, y: Array, x: Array, w: Array, b: Array, epsilon: float, **moving: Any
    ) -> Any:
        axes = matrix(x.shape, w.shape).axes
        return normalization_gradients(dy, x, w, axes, epsilon, True)

    @classmethod
    def _oper_cpu(
        cls, x: Array, w: Array, b: Array, epsilon: float, running: Running, momentum: float
    ) -> Any:
        batch = Batch(x, w.shape)
        y = batch.forward(x, w, b, epsilon)
        if running is not None:
            unbiased = batch.variance * (batch.rows / (batch.rows - 1))
            for variable, value in zip(running, (batch.mean, unbiased), strict=True):
                variable._overwrite((1 - momentum) * variable._host_value() + momentum * value)
        return y, batch

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        x = self._saved()[1]
        self._send(context, self._record.extra.backward(dy.astype(x.dtype, copy=False), x))

    @classmethod
    def _oper_gpu(
        cls, x: Array, w: Array, b: Array, epsilon: float, running: Running, momentum: float
    ) -> Any:
        arrays = running and (running[0]._begin_device_write(), running[1]._begin_device_write())
        if not kernels.fuses(x, w) and accepts(x):
            try:
                with cudnn_handler() as handle:
                    y, *saved = handle._batch_norm_forward(x, w, b, epsilon, arrays, momentum)
                return y, saved
            except LibraryError as error:
                if not error.refused:
                    raise
        own = kernels.measure(x, w, b, epsilon, arrays, momentum)
        return kernels.normalized(x, own), own

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        (_, x, w, _), saved = self._saved(), self._record.extra
        gradients = None
        if type(saved) is list:  # The forward pass was cuDNN's.
            try:
                with cudnn_handler() as handle:
                    epsilon = self._record.options["epsilon"]
                    gradients = handle.batch_norm_backward(dy, x, w, *saved, epsilon)
            except LibraryError as error:
                if not error.refused:
                    raise
                saved = kernels.scaled(w, None, *saved)
        gradients = gradients or kernels.gradients(dy, x, saved, True)
        self._send(context, gradients)


class FixedNorm(Normalization):
    """Normalising a batch that is not empty by a constant mean and variance."""

    reads = ("x", "w", "mean", "variance")

    @staticmethod
    def forward(
        xp: Any, x: Array, w: Array, b: Array, mean: Array, variance: Array, epsilon: float
    ) -> Array:
        y = x - mean
        y *= w / xp.sqrt(variance + epsilon)
        if b is not None:
            y += b
        return y

    @staticmethod
    def gradients(
        xp: Any,
        dy: Array,
        y: Array,
        x: Array,
        w: Array,
        b: Array,
        mean: Array,
        variance: Array,
        epsilon: float,
    ) -> Any:
        inverse = 1 / xp.sqrt(variance + epsilon)
        return (lambda: dy * (w * inverse)), (lambda: dy * (x - mean) * inverse), (lambda: dy)

    @classmethod
    def _oper_gpu(
        cls, x: Array, w: Array, b: Array, mean: Array, variance: Array, epsilon: float
    ) -> Any:
        if not kernels.fuses(x, w) and accepts(x):
            try:
                with cudnn_handler() as handle:
                    return handle.batch_norm_inference(x, w, b, mean, variance, epsilon)
            except LibraryError as error:
                if not error.refused:
                    raise
        saved = kernels.given(w, b, mean, variance, epsilon)
        return kernels.normalized(x, saved), saved

    def _backward_gpu(self, context: Grads, dy: Array, **kwargs: Any) -> None:
        _, x, w, _, mean, variance = self._saved()
        saved = self._record.extra or kernels.given(
            w, None, mean, variance, self._record.options["epsilon"]
        )
        self._send(context, kernels.gradients(dy, x, saved, False))
