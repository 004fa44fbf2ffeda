"""cuDNN's batch norm."""

from typing import Any

from ...base import layout
from ...base.dtypes import FLOAT32, promote
from ...base.geometry import matrix
from ...base.types import CupyArray
from .. import runtime
from ..lowering import fusion
from ..runtime import cupy
from ..runtime.binding import Binding, one_and_zero
from ..types import Value
from .library import BaseHandle, check_size, public, tensor

api = Binding(
    "cudnn",
    {
        "cudnnBatchNormalizationForwardTraining": "pipppppppppdppdpp",
        "cudnnBatchNormalizationForwardInference": "pipppppppppppd",
        "cudnnBatchNormalizationBackward": "pippppppppppppppdpp",
    },
    {"CUDNN_BATCHNORM_PER_ACTIVATION": 0, "CUDNN_BATCHNORM_SPATIAL": 1},
)


class _Call:
    """The descriptors of one call. cuDNN sees any x as (N, columns, rest, 1)."""

    def __init__(self, x: Value, w: Value) -> None:
        axes, order, rows, columns = matrix(x.shape, w.shape)
        check_size(x.shape)
        last = len(axes) > 1 and fusion.natural_order(x) == order
        self.order = order if last else layout.row_major(x.ndim)
        self.x, self.shape = fusion.dense(x, self.order), w.shape
        self.dtype = promote(x.dtype, FLOAT32)
        self.mode = api.CUDNN_BATCHNORM_SPATIAL if axes[1:] else api.CUDNN_BATCHNORM_PER_ACTIVATION
        shape, plain = (x.shape[0], columns, rows // x.shape[0], 1), layout.row_major(4)
        self.images = tensor(shape, layout.channels_last(4) if last else plain, x.dtype)
        self.vectors = tensor((1, columns, 1, 1), plain, self.dtype)
        self.factors = one_and_zero(x.dtype)
        self._held: list[CupyArray] = []  # Copies must outlive the call that reads them.

    def _pointer(self, value: Value, shape: layout.Shape, dtype: Any, order: Any = None) -> int:
        if value.shape != shape:
            raise ValueError(
                f"batch norm: got an argument of shape {value.shape} where x {self.x.shape} and "
                f"w {self.shape} need {shape}; reshape it"
            )
        self._held.append(fusion.dense(fusion.cast(value, dtype), order))
        return self._held[-1].data.ptr

    def image(self, value: Value) -> tuple[int, int]:
        """The descriptor and address of a value shaped like x."""
        return self.images, self._pointer(value, self.x.shape, self.x.dtype, self.order)

    def vector(self, value: Value) -> int:
        """The address of a value shaped like w. None stands for zeros."""
        value = cupy.zeros(self.shape, self.dtype) if value is None else value
        return self._pointer(value, self.shape, self.dtype)

    def new_image(self) -> CupyArray:
        return runtime.empty(self.x.shape, self.x.dtype, self.order)

    def new_vectors(self) -> tuple[CupyArray, CupyArray]:
        return cupy.empty(self.shape, self.dtype), cupy.empty(self.shape, self.dtype)


class BatchNormCalls(BaseHandle):
    """The handle's batch norm methods.

    x is (N, C, ...). The shape of w chooses the mode: (1, C, 1, ...) for one statistic per channel,
    or ``(1, *x.shape[1:])`` for one per element. b, the statistics and their gradients have the
    shape of w, and b may be None.
    """

    @public
    def batch_norm_forward(
        self, x: Value, w: Value, b: Value = None, epsilon: float = 1e-5
    ) -> tuple[Value, Value, Value]:
        """``(y, mean, inverse_std)``, normalising by the batch's own statistics."""
        return self._batch_norm_forward(x, w, b, epsilon, None, 0.0)

    def _batch_norm_forward(
        self, x: Value, w: Value, b: Value, epsilon: float, running: Any, momentum: float
    ) -> tuple[CupyArray, CupyArray, CupyArray]:
        call = _Call(x, w)
        y, (mean, inverse) = call.new_image(), call.new_vectors()
        api.cudnnBatchNormalizationForwardTraining(
            self.pointer,
            call.mode,
            *call.factors,
            *call.image(call.x),
            *call.image(y),
            call.vectors,
            call.vector(w),
            call.vector(b),
            momentum,
            *((None, None) if running is None else (array.data.ptr for array in running)),
            epsilon,
            mean.data.ptr,
            inverse.data.ptr,
        )
        return y, mean, inverse

    @public
    def batch_norm_inference(
        self, x: Value, w: Value, b: Value, mean: Value, variance: Value, epsilon: float = 1e-5
    ) -> Value:
        """``w * (x - mean) / sqrt(variance + epsilon) + b``."""
        call = _Call(x, w)
        y = call.new_image()
        api.cudnnBatchNormalizationForwardInference(
            self.pointer,
            call.mode,
            *call.factors,
            *call.image(call.x),
            *call.image(y),
            call.vectors,
            *map(call.vector, (w, b, mean, variance)),
            epsilon,
        )
        return y

    @public
    def batch_norm_backward(
        self, dy: Value, x: Value, w: Value, mean: Value, inverse_std: Value, epsilon: float = 1e-5
    ) -> tuple[Value, Value, Value]:
        """``(dx, dw, db)``, given the statistics that `batch_norm_forward` returned."""
        call = _Call(x, w)
        dx, (dw, db) = call.new_image(), call.new_vectors()
        api.cudnnBatchNormalizationBackward(
            self.pointer,
            call.mode,
            *call.factors,
            *call.factors,
            *call.image(call.x),
            *call.image(dy),
            *call.image(dx),
            call.vectors,
            call.vector(w),
            dw.data.ptr,
            db.data.ptr,
            epsilon,
            call.vector(mean),
            call.vector(inverse_std),
        )
        return dx, dw, db
