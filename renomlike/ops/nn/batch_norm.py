"""Batch norm. The shape of w says which axes the statistics are taken over."""

from typing import Any

from ...base.geometry import matrix
from ...base.types import Array
from ...core import Variable
from ...core.grads import Grads
from ...cpu import fused
from ...cuda.cudnn import cudnn_handler
from ...cuda.cudnn.library import accepts
from ...cuda.kernels import batch_norm as kernels
from ...cuda.runtime.binding import LibraryError
from .moments import Moments, normalized
from .norm import Normalization, Standardization

Running = tuple[Variable, ...] | None
"""The running mean and variance to move, shaped like w and of its type."""


class BatchNorm(Standardization):
    """Normalising a batch that is not empty by its own statistics."""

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
        return fused.evaluate(normalized, x, mean, w / xp.sqrt(variance + epsilon), None, b)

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
