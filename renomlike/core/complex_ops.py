"""Complex inputs, which an op refuses unless it allows them. On the GPU they go to plain CuPy."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base.dtypes import promote, real_of
from ..cuda import arrays
from ..cuda.lowering.fusion import force

if TYPE_CHECKING:
    from .op import Op

UNFUSED = object()
"""The ``extra`` of a record that `forward` ran, so that backward runs its plain formula too."""


def among(values: Sequence[Any]) -> bool:
    """Whether one of an op's raw inputs is complex."""
    for value in values:
        if value is not None and type(value) is not float and value.dtype.kind == "c":
            return True
    return False


def forward(
    op: type["Op"], values: Sequence[Any], options: dict[str, object]
) -> tuple[Any, object]:
    """Refuse the inputs, or run the op's formula on the GPU."""
    if not op.allows_complex:
        raise TypeError(
            f"{op.__name__}: needs real numbers but got complex ones; pass x.real, x.imag or abs(x)"
        )
    dtype = functools.reduce(promote, [x.dtype for x in values if hasattr(x, "dtype")])
    values = [force(arrays.cast(x, dtype)) if hasattr(x, "dtype") else x for x in values]
    if op._by_parts:
        real, imag = (force(op._oper_gpu(x, **options)) for x in (values[0].real, values[0].imag))
        y = real.astype(dtype)
        y.imag[...] = imag
        return y, UNFUSED
    y = op._oper_complex(*values, **options)
    is_truth = not isinstance(y, list) and y.dtype.kind == "b"
    return y.astype(real_of(dtype)) if is_truth else y, UNFUSED
