"""The cases. Each family is a generator, which draws its shapes from `Draw`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import renomlike as rm

FAMILIES = {}


class Case(NamedTuple):
    """``inputs`` holds a shape for each that takes a gradient, and an array for each that does not.

    ``peer`` defaults to ``ours``, which is then given the array module first.
    """

    name: str
    inputs: list
    ours: Callable
    peer: Callable | None = None
    only_float32: bool = False


class Draw:
    """Shapes of about ``elements`` elements."""

    def __init__(self, rng, elements):
        self.rng, self.elements = rng, elements

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        """Even on a logarithmic scale. Half of the larger ones are multiples of 8."""
        n = round(math.exp(self.rng.uniform(math.log(low), math.log(high))))
        return n - n % 8 if n > 16 and self.rng.integers(2) else n

    def rest(self, *lengths):
        """The length that fills the array up."""
        return max(round(self.elements * self.rng.uniform(0.5, 1.5) / math.prod(lengths)), 2)

    def matrices(self):
        """With a very short, a middling and a very long last axis."""
        for low, high in (2, 12), (50, 2000), (20_000, 200_000):
            n = self.between(low, high)
            yield self.rest(n), n

    def matrix(self):
        return list(self.matrices())[1]

    def images(self, channels=None, rank=2):
        channels = channels or 8 * self.between(3, 40)
        side = self.between(*{1: (200, 2000), 2: (12, 64), 3: (8, 20)}[rank])
        return self.rest(channels, side**rank, 2), channels, *[side] * rank

    def ids(self, count, *shape):
        return self.rng.integers(0, count, shape)


def family(cases):
    FAMILIES[cases.__name__] = cases
    return cases


@family
def elementwise(draw):
    shape = draw.matrix()
    yield Case("x * y", [shape, shape], lambda xp, x, y: x * y)
    yield Case("exp(-x * x) + sin(y)", [shape, shape], lambda xp, x, y: xp.exp(-x * x) + xp.sin(y))
    yield Case("where", [shape], lambda xp, x: xp.where(x > 0, x, 0.1 * x))
    yield Case("mask", [shape], lambda xp, x: x * ((x > -1) & (x < 1)))
    yield Case("clip", [shape], lambda xp, x: xp.clip(x, -1, 1))
    yield Case("maximum", [shape, shape], lambda xp, x, y: xp.maximum(x, y))
    yield Case("power", [shape], lambda xp, x: (x * x + 1) ** 0.3)
    yield Case("x + y.T", [shape, shape[::-1]], lambda xp, x, y: x + y.T)
    yield Case("sliced", [shape], lambda xp, x: x[1:, 1::2] * 2)
    for rows, columns in draw.matrices():
        yield Case("x * row", [(rows, columns), (columns,)], lambda xp, x, y: x * y)
        yield Case("x / column", [(rows, columns), (rows, 1)], lambda xp, x, y: x / (y * y + 1))


@family
def activations(draw):
    for name in "relu", "gelu", "sigmoid", "tanh", "softplus", "mish":
        yield Case(name, [draw.matrix()], getattr(rm, name), getattr(functional, name))
    yield Case("silu", [draw.matrix()], rm.swish, functional.silu)
    yield Case("dropout", [draw.matrix()], rm.dropout, functional.dropout)


@family
def reductions(draw):
    for shape in draw.matrices():
        for axis in 0, 1:
            yield Case(f"sum({axis})", [shape], lambda xp, x, axis=axis: x.sum(axis))
            yield Case(f"max({axis})", [shape], lambda xp, x, axis=axis: xp.amax(x, axis))
        axis = draw.one_of(0, 1)
        yield Case(
            f"var({axis})",
            [shape],
            lambda x, axis=axis: x.var(axis),
            lambda x, axis=axis: x.var(axis, correction=0),
        )
        yield Case(f"cumsum({axis})", [shape], lambda xp, x, axis=axis: xp.cumsum(x, axis))
    for axes in (0, 2, 3), (2, 3), (1,), (0, 2):
        yield Case(f"mean{axes}", [draw.images()], lambda xp, x, axes=axes: x.mean(axes))
    yield Case("sum()", [draw.matrix()], lambda xp, x: x.sum())
    yield Case("x.T.sum(1)", [draw.matrix()], lambda xp, x: x.T.sum(1))
    yield Case("norm", [draw.matrix()], lambda xp, x: xp.linalg.norm(x, axis=1))
    yield Case("sort", [draw.matrix()], np.sort, lambda x: x.sort(stable=True)[0])


@family
def softmax(draw):
    for shape in draw.matrices():
        for name, axis in ("softmax", 1), ("log_softmax", draw.one_of(0, 1)), ("logsumexp", 1):
            sides = (getattr(library, name) for library in (rm, torch))
            yield Case(f"{name}({axis})", [shape], *(lambda x, f=f, a=axis: f(x, a) for f in sides))
        labels = draw.ids(shape[1], shape[0])
        yield Case("cross entropy", [shape, labels], rm.smce, functional.cross_entropy)


@family
def norms(draw):
    for rows, n in [draw.matrix(), *draw.matrices()]:
        yield Case(
            "layer norm",
            [(rows, n), (n,), (n,)],
            rm.layer_norm,
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        )
    shape = draw.matrix()
    yield Case(
        "RMS norm",
        [shape, shape[1:]],
        rm.rms_norm,
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
    )
    shape = draw.images()
    for groups in 8, shape[1]:
        yield Case(
            f"group norm of {groups}",
            [shape, *[(1, shape[1], 1, 1)] * 2],
            lambda x, w, b, groups=groups: rm.group_normalize(x, w, b, groups),
            lambda x, w, b, groups=groups: functional.group_norm(x, groups, w.ravel(), b.ravel()),
        )
    for shape in draw.images(), draw.images(draw.between(3, 30)), draw.matrix():
        mode = "feature" if len(shape) == 4 else "activation"
        peer = torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d
        ours = rm.BatchNormalize(mode=mode, initializer=rm.Constant(1))
        yield Case("batch norm", [shape], ours, peer(shape[1]))


@family
def products(draw):
    side = round(draw.elements**0.5)
    k, n, small = draw.between(side // 4, side), draw.between(side // 4, side), draw.between(3, 24)
    yield Case("a @ b", [(side, k), (k, n)], lambda xp, a, b: a @ b)
    yield Case("a.T @ b", [(k | 1, side), (k | 1, n | 1)], lambda xp, a, b: a.T @ b)
    yield Case("a @ b.T", [(side // 4, 256), (8 * side + 1, 256)], lambda xp, a, b: a @ b.T)
    yield Case("a @ v", [(side, k), (k,)], lambda xp, a, b: a @ b)
    yield Case("skinny", [(draw.rest(64), 64), (64, draw.one_of(1, 3, 10))], lambda xp, a, b: a @ b)
    yield Case("stack", [(draw.rest(small, small, 2), small, small)] * 2, lambda xp, a, b: a @ b)
    heads = draw.rest(8, 128, 128, 2), 128, 8, 64
    yield Case("einsum", [heads, heads], lambda xp, q, k: xp.einsum("bqhd,bkhd->bhqk", q, k))


def _convolution(name, x, outputs, kernel, groups=1, stride=1, dilation=1):
    w = outputs, x[1] // groups, *[kernel] * (len(x) - 2)
    settings = stride, dilation * (kernel // 2), dilation, groups
    peer = getattr(functional, f"conv{len(x) - 2}d")
    sides = (lambda x, w, f=f: f(x, w, None, *settings) for f in (rm.conv, peer))
    return Case(name, [x, w], *sides)


@family
def convolutions(draw):
    x = draw.images(8 * draw.between(4, 16))
    yield _convolution("3x3", x, 8 * draw.between(4, 16), 3)
    yield _convolution("1x1", x, draw.between(20, 200), 1)
    yield _convolution("stride 2", x, 2 * x[1], 3, stride=2)
    yield _convolution("dilated", x, x[1], 3, dilation=2)
    yield _convolution("grouped", x, x[1], 3, groups=draw.one_of(2, 4, 8))
    yield _convolution("few channels", (x[0], draw.one_of(1, 3), *x[2:]), 32, draw.one_of(3, 5, 7))
    for kernel, stride in (3, 1), (3, 2), (draw.one_of(5, 7), 1):
        x = draw.images()
        yield _convolution(f"depthwise, stride {stride}", x, x[1], kernel, x[1], stride)
    yield _convolution("1-D", draw.images(64, 1), 64, draw.one_of(3, 5))
    yield _convolution("1-D, long and grouped", draw.images(64, 1), 128, draw.between(15, 41), 4, 4)
    yield _convolution("3-D", draw.images(16, 3), 16, 3)
    n, *sample = draw.images(64)
    sides = (
        lambda x, w, f=f: f(x, w, None, 2, 1) for f in (rm.deconv, functional.conv_transpose2d)
    )
    yield Case("transposed", [(max(n // 2, 1), *sample), (64, 32, 4, 4)], *sides)


@family
def pooling(draw):
    kinds = (rm.max_pool2d, functional.max_pool2d), (rm.average_pool2d, functional.avg_pool2d)
    for sides in kinds:
        for window in (2, 2, 0), (3, draw.one_of(1, 2), 1):
            each = (lambda x, f=f, window=window: f(x, *window) for f in sides)
            yield Case(f"{sides[1].__name__}{window}", [draw.images()], *each)
    for mode in "nearest", "linear":
        n, *sample = draw.images()
        yield Case(
            f"upsample {mode}",
            [(max(n // 2, 1), *sample)],
            lambda x, mode=mode: rm.upsample(x, 2, mode=mode),
            lambda x, mode=mode: functional.interpolate(x, None, 2, mode.replace("lin", "bilin")),
        )


@family
def attention(draw):
    for causal, depth in (True, 64), (False, draw.one_of(32, 48, 128)):
        steps = draw.between(100, 1500)
        yield Case(
            "causal" if causal else "full",
            [(draw.rest(4, steps, depth, 6), 4, steps, depth)] * 3,
            lambda *qkv, causal=causal: rm.attention(*qkv, causal=causal),
            lambda *qkv, c=causal: functional.scaled_dot_product_attention(*qkv, is_causal=c),
        )


@family
def moves(draw):
    shape = rows, columns = draw.matrix()
    for axis in 0, 1:
        yield Case(f"join({axis})", [shape] * 2, lambda xp, *x, a=axis: xp.concatenate(x, a))
    yield Case("stack", [shape] * 3, lambda xp, *parts: xp.stack(parts, -1))
    yield Case("roll", [shape], lambda xp, x: xp.roll(x, 3, 1))
    yield Case("transpose", [shape], lambda xp, x: x.T.reshape(-1))
    yield Case("pad", [shape], lambda x: np.pad(x, 2), lambda x: functional.pad(x, [2] * 4))
    yield Case("x[ids]", [shape, draw.ids(rows, rows)], lambda xp, x, ids: x[ids])
    yield Case("x[:, ids]", [shape, draw.ids(columns, columns)], lambda xp, x, ids: x[:, ids])
    few = draw.between(10, 1000)
    table = [draw.ids(few, rows), (few, columns)]
    yield Case("lookup", table, rm.lookup, functional.embedding)
    yield Case(
        "index_add",
        [(few, columns), draw.ids(few, rows), shape],
        rm.index_add,
        lambda x, ids, values: x.index_add(0, ids, values),
    )
    yield Case(
        "take_along_axis",
        [shape, draw.ids(columns, rows, 8)],
        lambda x, ids: np.take_along_axis(x, ids, 1),
        lambda x, ids: x.gather(1, ids),
    )
