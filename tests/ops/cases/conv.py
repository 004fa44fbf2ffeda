import itertools

import numpy as np

import renomlike as rm

from . import Case


def links(size, places, w, stride, padding, dilation, flip):
    """Every (place, pixel, weights) that a convolution multiplies, one at a time."""
    for place in itertools.product(*map(range, places)):
        for tap in itertools.product(*map(range, w.shape[2:])):
            pixel = np.multiply(place, stride) + np.multiply(tap, dilation) - padding
            if np.all(pixel >= 0) and np.all(pixel < size):
                yield place, pixel, w[:, :, *([-1 - j for j in tap] if flip else tap)]


def full_matrix(weights, groups):
    return np.block(
        [
            [part * (i == j) for j in range(groups)]
            for i, part in enumerate(np.split(weights, groups))
        ]
    )


def with_bias(y, b):
    return y if b is None else y + b.reshape(-1, *[1] * (y.ndim - 2))


def slow_conv(x, w, b=None, stride=1, padding=0, dilation=1, groups=1, cover_all=False, flip=False):
    size, span = np.array(x.shape[2:]), np.multiply(dilation, np.array(w.shape[2:]) - 1) + 1
    places = (np.ceil if cover_all else np.floor)((size + np.multiply(2, padding) - span) / stride)
    y = np.zeros((len(x), len(w), *places.astype(int) + 1))
    for place, pixel, weights in links(size, y.shape[2:], w, stride, padding, dilation, flip):
        y[:, :, *place] += x[:, :, *pixel] @ full_matrix(weights, groups).T
    return with_bias(y, b)


def slow_deconv(
    x, w, b=None, stride=1, padding=0, dilation=1, groups=1, output_size=None, flip=False
):
    places, span = np.array(x.shape[2:]), np.multiply(dilation, np.array(w.shape[2:]) - 1) + 1
    size = output_size or np.multiply(stride, places - 1) + span - np.multiply(2, padding)
    y = np.zeros((len(x), w.shape[1] * groups, *size))
    for place, pixel, weights in links(size, places, w, stride, padding, dilation, flip):
        y[:, :, *pixel] += x[:, :, *place] @ full_matrix(weights, groups)
    return with_bias(y, b)


def row(name, shapes, errors=(), **how):
    op, ref = (rm.deconv, slow_deconv) if name.startswith("deconv") else (rm.conv, slow_conv)
    return Case(
        lambda *xs: op(*xs, **how), lambda *xs: ref(*xs, **how), shapes, name, errors=list(errors)
    )


def refused(op, shapes, pattern, **how):
    return lambda: op(*map(np.ones, shapes), **how), ValueError, pattern


IMAGE = (2, 3, 4, 4)
CASES = [
    row(
        "conv2d",
        [[(0, 2, 4, 4), (3, 2, 3, 3), (3,)], [(2, 8, 4, 3), (8, 8, 3, 2), (1, 8, 1, 1)]],
        [
            refused(rm.conv, [IMAGE, (2, 4, 3, 3)], "conv2d: x has 3 channels but w expects 4"),
            refused(rm.conv, [IMAGE, (2, 3, 3)], "same number of spatial axes"),
            refused(rm.conv, [IMAGE, (2, 3, 5, 5)], "does not fit"),
            refused(rm.conv, [IMAGE, (2, 3, 3, 3), (3,)], r"b is \(3,\)"),
            refused(rm.conv, [IMAGE, (2, 1, 3, 3)], "groups is 3", groups=3),
            refused(rm.conv, [IMAGE, (2, 3, 3, 3)], "stride is 0", stride=0),
            refused(rm.conv, [IMAGE, (2, 3, 3, 3)], "padding is", padding=[1, 1, 1]),
        ],
        padding=1,
        flip=True,
    ),
    row(
        "conv2d_grouped",
        [[(2, 4, 6, 5), (6, 2, 3, 2)]],
        stride=(2, 1),
        padding=(1, 0),
        dilation=(1, 2),
        groups=2,
    ),
    row("conv1d_cover_all", [[(2, 3, 6), (2, 3, 3)]], stride=2, cover_all=True),
    row("conv3d", [[(1, 2, 3, 4, 3), (2, 2, 2, 3, 2)]], stride=(1, 2, 1), padding=(0, 1, 0)),
    row(
        "deconv2d",
        [[(0, 2, 3, 3), (2, 3, 3, 3)], [(2, 4, 3, 3), (4, 3, 3, 3), (3,)]],
        [
            refused(rm.deconv, [IMAGE, (2, 3, 3, 3)], "deconv2d: x has 3 channels but w expects 2"),
            refused(rm.deconv, [IMAGE, (3, 2, 3, 3)], "output_size is", output_size=7),
            refused(rm.deconv, [IMAGE, (3, 2, 3, 3)], "less padding", padding=3),
        ],
        stride=2,
        padding=1,
        output_size=(6, 5),
        flip=True,
    ),
    row("deconv1d_grouped", [[(2, 4, 5), (4, 3, 3)]], padding=1, dilation=2, groups=2),
]
