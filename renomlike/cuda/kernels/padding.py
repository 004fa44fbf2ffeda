"""Padding with zeros to the multiples of 8 on which the tensor cores run fastest."""

import functools

from ...base.layout import Order
from ...base.types import CupyArray
from ..lowering import fusion
from ..runtime import compiler
from ..types import Value

_THREADS = 256
_stored_as = functools.cache(lambda dtype: compiler.define(S=dtype))


def aligned(length: int) -> int:
    return compiler.blocks(length, 8) * 8


def clear(array: CupyArray) -> None:
    """Set a dense array to zero."""
    array.data.memset_async(0, array.nbytes)


def write_rows(out: CupyArray, value: Value, order: Order, width: int, padded: int) -> None:
    """Walk a value, which may be pending, in ``order``, and write each ``width`` as ``padded``."""
    source = fusion.Source([value], value.shape, order, width)
    grid = (compiler.blocks(value.size, _THREADS * source.code.lanes),)
    arguments, macros = (value.size, width, padded, out), _stored_as(out.dtype)
    source.launch("pad_rows.cu", "pad_rows", grid, (_THREADS,), *arguments, macros=macros)
