"""Matrix products."""

import math
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.layout import Shape, by_columns
from ...base.types import Array, Thunks
from ...core import Node, Op
from ...core.dispatch import implements
from ...core.grads import Grads
from ...core.record import Piece
from ...cpu import fused
from ...cpu import matmul as host
from ...cuda import arrays, products
from ...cuda.lowering import fusion
from ...cuda.types import Value
from ...expr import graph
from ..array.shape import Reshape, Transpose, reshape
from ..math.arithmetic import Multiply
from ..operands import operand, shape_of
from . import reuse


def _t(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _rows(x: Array) -> Array:
    """(..., k) as one matrix."""
    return x if x.ndim == 2 else Reshape.on(x, shape=(math.prod(x.shape[:-1]), x.shape[-1]))


def repeats(x: Array, stack: Shape) -> Shape:
    """The axes of a stack, counted from the end, along which the matrices of x are broadcast."""
    return tuple(axis - len(stack) - 2 for axis in arrays.broadcast_axes(x.shape[:-2], stack) or ())


def side_by_side(x: Array, axes: Shape, inner: int = -1) -> Array:
    """The stack without those axes, which join each matrix's ``inner`` axis. That comes last."""
    kept = [axis for axis in range(-x.ndim, 0) if axis not in (*axes, inner)]
    moved = Transpose.on(x, axes=tuple(axis % x.ndim for axis in (*kept, *axes, inner)))
    return Reshape.on(moved, shape=(*moved.shape[: len(kept)], math.prod(moved.shape[len(kept) :])))


def is_shared(x: Array, dy: Array, terms: int) -> bool:
    """Whether x is broadcast, and a gradient for each of its uses would outgrow its two factors."""
    *_, m, n = x.shape
    return x.shape[:-2] != dy.shape[:-2] and m * n > (m + n) * terms


def gradient_of(x: Array, dy: Array, other: Array, inner: int = -1) -> Array:
    """That of x in ``x @ other``, or with ``inner=-2`` in ``other @ x``."""
    a, b = (dy, other) if inner == -1 else (other, dy)
    if not is_shared(x, dy, dy.shape[inner]):
        return MatMul.on(a, _t(b)) if inner == -1 else MatMul.on(_t(a), b)
    a, b = (side_by_side(each, repeats(x, dy.shape[:-2]), inner) for each in (a, b))
    return Reshape.on(MatMul.on(a, Transpose.on(b, axes=by_columns(b.ndim))), shape=x.shape)


class Product(Op):
    """An op whose first two inputs are each read only by the gradient of the other."""

    dtypes, allows_complex, _lazy = "autocast", True, True

    @classmethod
    def _unread(cls, count: int, constants: tuple[int, ...]) -> Iterable[int]:
        return set(range(count)) - {3 - factor for factor in (1, 2) if factor not in constants}


class MatMul(Product):
    """Stacks of matrices, whose leading axes broadcast."""

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return host.matmul(a, b)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: gradient_of(a, dy, b)), (lambda: gradient_of(b, dy, a, -2))

    @classmethod
    def _oper_gpu(cls, a: Value, b: Value) -> Value:
        return products.matmul(a, b)

    def _backward_gpu(self, context: Grads, dy: Any, **kwargs: object) -> None:
        _, a, b = self._saved()

        def da() -> Value:
            if is_shared(a, dy, dy.shape[-1]):
                return gradient_of(a, dy, b)
            return products.laid_out_like(a, dy, b, "a @ b.T")

        def db() -> Value:
            if is_shared(b, dy, dy.shape[-2]):
                return gradient_of(b, dy, a, -2)
            return products.laid_out_like(b, a, dy, "a.T @ b")

        self._send(context, (da, db))


class RepeatedMatMul(MatMul):
    """For a stack ``b`` that repeats one matrix, whose every copy takes its own gradient."""

    @staticmethod
    def forward(xp: ModuleType, a: Array, b: Array) -> Array:
        return Linear.forward(xp, a, b[0], None)

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, b: Array) -> Thunks:
        return (lambda: RepeatedMatMul.on(dy, _t(b))), (lambda: MatMul.on(_t(a), dy))

    @classmethod
    def _oper_gpu(cls, a: Value, b: Value, product: products.Product = "a @ b") -> Value:
        first = fusion.move(b, graph.sliced(b.shape, (0,)))
        return products.matmul(a, first, None, None, product, False)

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        _, a, b = self._saved()
        gradients = (
            lambda: self._oper_gpu(dy, b, "a @ b.T"),
            lambda: products.matmul(a, dy, product="a.T @ b"),
        )
        self._send(context, gradients)


class Linear(Product):
    """``x @ w + b`` for x of any leading shape, as one product. ``b`` may be None."""

    @staticmethod
    def forward(xp: ModuleType, x: Array, w: Array, b: Array | None) -> Array:
        y = host.matmul(_rows(x), w)
        if b is not None:
            fused.store(y, b.reshape(-1), np.add)
        return y if x.ndim == 2 else y.reshape(*x.shape[:-1], w.shape[1])

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, x: Array, w: Array, b: Array) -> Thunks:
        return (
            lambda: Linear.on(dy, w.T, None),
            lambda: MatMul.on(_rows(x).T, _rows(dy)),
            lambda: _rows(dy),
        )

    @classmethod
    def _oper_gpu(cls, x: Value, w: Value, b: Value | None) -> Value:
        return products.matmul(x, w, b, None, "a @ b", False)

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        y, x, w, b = self._saved()
        gradients = self.gradients(np, dy, y, x, w, b)
        waiting = reuse.pieces(context, x, dy, *context._wanted(self)[1:])
        self._send(context, gradients if waiting is None else (gradients[0], *waiting))

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        _, x, w, _ = self._saved()
        source, weight, bias = context._wanted(self)
        dx: Value | None = None
        dw: Value | Piece | None = None
        db: Value | Piece | None = None
        if waiting := reuse.pieces(context, x, dy, weight, bias):
            (dw, db), weight, bias = waiting, None, None
        dy, dtype = products.spaced(dy, x.shape[-1]), dy.dtype
        if bias is not None:  # First, so that a pending dy is computed in the same pass.
            db = arrays.sum_to(dy, bias.shape[-dy.ndim :], bias.dtype)
        if source is not None:
            dx = products.matmul(dy, w, None, dtype, "a @ b.T", False)
        if weight is not None:
            dtype = reuse.sum_type(dtype, weight.dtype)
            if source is not None and products.is_column_major(w):  # As in x @ table.T.
                dw = products.transposed(products.matmul(dy, x, None, dtype, "a.T @ b", False))
            else:
                dw = products.matmul(x, dy, None, dtype, "a.T @ b", False)
        self._send(context, (dx, dw, db))


class MatVec(Product):
    """``a @ v`` for a vector v, and an a of any rank."""

    @staticmethod
    def forward(xp: ModuleType, a: Array, v: Array) -> Array:
        if a.size < fused.SMALL:
            return a @ v
        return host.matmul(_rows(a), v[:, None]).reshape(a.shape[:-1])

    @staticmethod
    def gradients(xp: ModuleType, dy: Array, y: Array, a: Array, v: Array) -> Thunks:
        if a.ndim == 1:
            return (lambda: dy * v), (lambda: dy * a)
        flat = dy if a.ndim == 2 else dy.reshape(-1)
        return (lambda: Multiply.on(dy[..., None], v)), (lambda: MatVec.on(_rows(a).T, flat))

    @classmethod
    def _oper_gpu(cls, a: Value, v: Value) -> Value:
        return products.times_vector(a, v, a.dtype)

    def _backward_cpu(self, context: Grads, dy: Array, **kwargs: object) -> None:
        self._send_outer(context, dy, *self.gradients(np, dy, *self._saved()))

    def _backward_gpu(self, context: Grads, dy: Value, **kwargs: object) -> None:
        (_, a, v), column = self._saved(), fusion.reshape(dy, (*dy.shape, 1))

        def da() -> Value:
            return fusion.defer(np.multiply, (column, v), a.shape, dy.dtype)

        def dv() -> Value:
            dtype = reuse.sum_type(dy.dtype, self._record.inputs[1].dtype)
            return products.weighted_rows(a, column, dtype)

        self._send_outer(context, dy, da, dv)

    def _send_outer(self, context: Grads, dy: Value, *thunks: Callable | None) -> None:
        """In a loop, the outer products wait and become one product of matrices."""
        _, a, v = self._saved()
        waiting = a.ndim == 2 and reuse.pieces(context, dy, v, context._wanted(self)[0], None)
        self._send(context, (waiting[0], thunks[1]) if waiting else thunks)


def _mismatch(name: str, a: ArrayLike, b: ArrayLike, advice: str) -> ValueError:
    return ValueError(f"{name}: cannot multiply {np.shape(a)} by {np.shape(b)}; {advice}")


@implements(np.matmul)
def matmul(a: ArrayLike, b: ArrayLike) -> Node:
    left, right = shape_of(a), shape_of(b)
    if not left or not right:
        raise _mismatch("matmul", a, b, "use * to multiply by a number")
    if left[-1] != right[-min(len(right), 2)]:
        raise _mismatch("matmul", a, b, "the inner lengths differ, so transpose or reshape one")
    if len(right) == 2:
        return Linear.apply(a, b, None)
    if len(right) == 1:
        return MatVec.apply(a, b)
    a, b = operand(a), operand(b)  # Plain arrays stay so until they meet a Node, and take its type.
    if len(left) == 1:
        return reshape(MatMul.apply(a.reshape(1, left[0]), b), right[:-2] + right[-1:])
    if len(left) == 2 and math.prod(left) > sum(left) * right[-1]:
        # As one product, so that the gradient of a large matrix is not made once for each of b's.
        return Linear.apply(_t(b), a.T, None).swapaxes(-1, -2)
    if any(m != n and 1 not in (m, n) for m, n in zip(left[-3::-1], right[-3::-1], strict=False)):
        raise _mismatch("matmul", a, b, "the leading axes must be equal or have length 1")
    return MatMul.apply(a, b)


def dot(lhs: ArrayLike, rhs: ArrayLike) -> Node:
    """The matrix product; for other ranks, what ``np.dot`` gives.

    Example:
        >>> rm.dot(np.ones((2, 3)), np.ones((3, 4))).shape
        (2, 4)
    """
    left, right = shape_of(lhs), shape_of(rhs)
    if not left or not right:
        return Multiply.apply(lhs, rhs)
    if len(right) <= 2:
        return matmul(lhs, rhs)
    if left[-1] != right[-2]:
        raise _mismatch("dot", lhs, rhs, "the inner lengths differ, so transpose or reshape one")
    columns = right[:-2] + right[-1:]
    matrix = np.moveaxis(operand(rhs), -2, 0).reshape(right[-2], math.prod(columns))
    return reshape(matmul(lhs, matrix), left[:-1] + columns)


implements(np.dot)(lambda a, b: dot(a, b))


def linear(x: ArrayLike, w: ArrayLike, b: ArrayLike | None = None) -> Node:
    """``x @ w + b``, with x (..., I), w (I, O), and b (O,) or (1, O).

    Example:
        >>> rm.linear(np.ones((5, 2, 3)), np.ones((3, 4)), np.zeros(4)).shape
        (5, 2, 4)
    """
    features, weight = shape_of(x), shape_of(w)
    if len(weight) != 2 or features[-1:] != weight[:1]:
        raise ValueError(
            f"dense: x is {features} but w is {weight}, and the last axis of x must match the "
            "first of w; flatten images with rm.flatten, or check the layer's input size"
        )
    if b is not None and shape_of(b) not in ((weight[1],), (1, weight[1])):
        raise ValueError(f"dense: b is {shape_of(b)} but w is {weight}; give one bias per column")
    return Linear.apply(x, w, b)
