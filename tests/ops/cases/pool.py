"""Pooling, unpooling, upsampling and LRN."""

import numpy as np

import renomlike as rm

from . import Case


def windows(size, kernel, stride=1, padding=0, ceil_mode=False):
    """The pooled size, and each window's position with its slices of the image."""
    k, s, p = (np.broadcast_to(n, len(size)) for n in (kernel, stride, padding))
    pooled = (np.ceil if ceil_mode else np.floor)((size + 2 * p - k) / s).astype(int) + 1
    if ceil_mode:
        pooled -= (pooled - 1) * s >= size + p
    starts = [(at, at * s - p) for at in np.ndindex(*pooled)]
    return tuple(pooled), [
        ((..., *at), (..., *map(slice, np.maximum(a, 0), np.maximum(a + k, 0)))) for at, a in starts
    ]


def pooled(mode, x, kernel, *args, **kwargs):
    size, places = windows(x.shape[2:], kernel, *args, **kwargs)
    y, axes = np.zeros(x.shape[:2] + size), tuple(range(2, x.ndim))
    for at, pixels in places:
        if mode == "max":
            y[at] = x[pixels].max(axes)
        elif mode == "l2":
            y[at] = np.sqrt((x[pixels] ** 2).sum(axes))
        else:
            y[at] = x[pixels].sum(axes) / np.prod(np.broadcast_to(kernel, len(axes)))
    return y


def normalised(x, n=5, k=2, a=1e-4, b=0.75):
    y = np.zeros(x.shape)
    for c in range(x.shape[1]):
        near = x[:, max(c - n // 2, 0) : c + n // 2 + 1]
        y[:, c] = x[:, c] / (k + a * (near**2).sum(1)) ** b
    return y


def distinct(rng, shape):
    """Values that stay apart in bfloat16, up to 512 of them, so that no maximum is tied."""
    steps = rng.permutation(int(np.prod(shape))).reshape(shape)
    return (-1.0) ** steps * (1 + steps // 2 % 128 / 128) * 0.5 ** (steps // 256)


def channels_last(x):
    """The same values in NHWC memory, as a convolution gives them."""
    order = (0, *range(2, x.ndim), 1)
    moved = rm.reshape(x, x.shape).transpose(order)
    return moved.reshape(-1).reshape(moved.shape).transpose(np.argsort(order).tolist())


def pooling(name, op, mode, shapes, *args, errors=(), **kwargs):
    return Case(
        op,
        lambda x: pooled(mode, x, *args, **kwargs),
        shapes,
        name,
        distinct,
        list(errors),
    )


def across_channels(mode, x):
    rows = np.moveaxis(x, 1, -1).reshape(len(x), -1, x.shape[1])
    y = pooled(mode, rows, 3, 2, 1)
    return np.moveaxis(y.reshape(len(x), *x.shape[2:], -1), -1, 1)


def unpooled(x, guide, *sizes):
    """Without a guide's maxima to follow, which a shape stands for, values are shared evenly."""
    shape = guide if isinstance(guide, tuple) else guide.shape
    y = np.zeros(shape)
    for at, pixels in windows(shape[2:], *sizes)[1]:
        value = x[at][..., None, None]
        if isinstance(guide, tuple):
            y[pixels] += value / sizes[0] ** 2
        else:
            y[pixels] += value * (guide[pixels] == guide[pixels].max((2, 3), keepdims=True))
    return y


def resized(x, size, mode, align_corners=False):
    for axis, new in enumerate(size, 2):
        old = x.shape[axis]
        at = (
            np.linspace(0, old - 1, new)
            if align_corners
            else (np.arange(new) + 0.5) * old / new - 0.5
        )
        if mode == "nearest":
            at = np.floor(np.arange(new) * old / new)
        matrix = np.array([np.interp(at, np.arange(old), row) for row in np.eye(old)])
        x = np.moveaxis(np.tensordot(x, matrix, (axis, 0)), -1, axis)
    return x


def regions_pooled(x, rois, outh, outw, scale):
    y = np.zeros((len(rois), x.shape[1], outh, outw))
    for r, i, j in np.ndindex(len(rois), outh, outw):
        x0, y0, x1, y1 = np.round(np.multiply(rois[r][1:], scale))
        h, w = max(y1 - y0 + 1, 1), max(x1 - x0 + 1, 1)
        starts = np.floor([y0 + i * h / outh, x0 + j * w / outw])
        stops = np.ceil([y0 + (i + 1) * h / outh, x0 + (j + 1) * w / outw])
        rows, columns = map(slice, *np.maximum([starts, stops], 0).astype(int))
        patch = x[rois[r][0], :, rows, columns]
        y[r, :, i, j] = patch.max((1, 2)) if patch.size else 0
    return y


GUIDE = distinct(np.random.default_rng(1), (2, 3, 5, 6))
ROIS = [[1, 0, 0, 9, 7], [0, 3, 1, 5, 5], [1, -6, 4, 30, 12], [0, 8, 8, 2, 2]]
IMAGE = np.zeros((1, 2, 4, 4))
STRONG = {"k": 1.5, "a": 0.4}

CASES = [
    pooling(
        "max_pool2d",
        lambda x: rm.max_pool2d(x, 3, 2, 1),
        "max",
        [(0, 2, 4, 4), (2, 3, 5, 6)],
        3,
        2,
        1,
        errors=[
            (lambda: rm.max_pool2d(IMAGE[0]), ValueError, r"max_pool2d.*\(2, 4, 4\).*H, W"),
            (lambda: rm.max_pool2d(IMAGE, 5), ValueError, "does not fit"),
            (lambda: rm.max_pool2d(IMAGE, 2, 0), ValueError, "stride is 0"),
            (lambda: rm.max_pool2d(IMAGE, 2, 1, 2), ValueError, "nothing but padding"),
            (lambda: rm.max_pool2d(IMAGE[:, :, :0], 2, 1, 1), ValueError, "no pixels"),
            (lambda: rm.MaxPool2d((2, 2, 2)), ValueError, "MaxPool2d: the kernel size"),
            (lambda: rm.MaxPool3d()(IMAGE), ValueError, "MaxPool3d.*D, H, W"),
        ],
    ),
    pooling(
        "max_pool_channels_last",
        lambda x: rm.MaxPool2d(3, 0, 2, ceil_mode=True)(channels_last(x)),
        "max",
        [(2, 8, 5, 6)],
        3,
        2,
        ceil_mode=True,
    ),
    pooling("max_pool1d", rm.MaxPool1d(2, 1, 3), "max", [(2, 2, 7)], 2, 3, 1),
    pooling("max_pool3d", rm.MaxPool3d((2, 3, 1)), "max", [(1, 2, 3, 4, 2)], (2, 3, 1)),
    pooling(
        "average_pool2d",
        lambda x: rm.average_pool2d(x, (3, 2), (2, 1), 1),
        "average",
        [(0, 2, 4, 4), (2, 3, 5, 6)],
        (3, 2),
        (2, 1),
        1,
    ),
    pooling(
        "average_pool_channels_last",
        lambda x: rm.AveragePool3d(2, 0, 2, ceil_mode=True)(channels_last(x)),
        "average",
        [(2, 4, 3, 2, 5)],
        2,
        2,
        ceil_mode=True,
    ),
    pooling("l2_poolnd", rm.L2PoolNd(2, 1, 2), "l2", [(2, 3, 4, 5)], 2, 2, 1),
    Case(
        lambda x: tuple(rm.ChannelPool(3, 1, 2, mode=m)(x) for m in ("max", "average")),
        lambda x: tuple(across_channels(m, x) for m in ("max", "average")),
        [(2, 6, 2, 2)],
        "channel_pool",
        distinct,
        [(lambda: rm.channel_pool(IMAGE, mode="min"), ValueError, "mode must be")],
    ),
    Case(
        rm.GlobalAveragePool(),
        lambda x: x.mean(tuple(range(2, x.ndim))),
        [(0, 2, 3), (2, 4, 3, 5)],
        "global_average_pool",
        errors=[(lambda: rm.global_average_pool(np.ones((2, 3))), ValueError, "spatial axes")],
    ),
    Case(
        rm.Lrn(**STRONG),
        lambda x: normalised(x, **STRONG),
        [(0, 3, 2, 2), (3, 4), (2, 7, 2, 3)],
        "lrn",
        errors=[
            (lambda: rm.lrn(np.ones(3)), ValueError, r"lrn: x is \(3,\)"),
            (lambda: rm.Lrn(n=0), ValueError, "n must be"),
            (lambda: rm.lrn(IMAGE, k=-1), ValueError, "k must be"),
        ],
    ),
    Case(
        lambda x: rm.lrn(channels_last(x), 4, b=0.6, **STRONG),
        lambda x: normalised(x, 4, b=0.6, **STRONG),
        [(2, 24, 3, 3)],
        "lrn_channels_last",
    ),
    Case(
        lambda x: rm.lrn(x, 21, b=0.005, **STRONG),
        lambda x: normalised(x, 21, b=0.005, **STRONG),
        [(2, 13, 2)],
        "lrn_beyond_cudnn",
    ),
    Case(
        lambda x: rm.MaxUnPool2d()(x, rm.max_pool2d(GUIDE, 3, 2, 1)),
        lambda x: unpooled(x, GUIDE, 3, 2, 1),
        [(2, 3, 3, 3)],
        "max_unpool2d",
        errors=[
            (lambda: rm.max_unpool2d(IMAGE, IMAGE), TypeError, "max pooling returned.*ndarray"),
            (lambda: rm.max_unpool2d(IMAGE, rm.average_pool2d(IMAGE, 1)), TypeError, "of average"),
            (lambda: rm.max_unpool2d(IMAGE, rm.max_pool2d(IMAGE)), ValueError, r"\(1, 2, 2, 2\)"),
        ],
    ),
    Case(
        lambda x: rm.AverageUnPool2d()(x, rm.average_pool2d(GUIDE, 3, 2, 1)),
        lambda x: unpooled(x, GUIDE.shape, 3, 2, 1),
        [(2, 3, 3, 3)],
        "average_unpool2d",
        errors=[(lambda: rm.average_unpool2d(np.ones((11, 1, 1, 13))), ValueError, "prev_pool")],
    ),
    Case(
        lambda x: rm.unpool_by_indices(x, rm.pool_indices(rm.max_pool2d(GUIDE, 3, 2, 1)), (5, 6)),
        lambda x: unpooled(x, GUIDE, 3, 2, 1),
        [(2, 3, 3, 3)],
        "unpool_by_indices",
        errors=[
            (lambda: rm.unpool_by_indices([[[1.0]]], [[[4]]], 4), IndexError, "index 4"),
            (lambda: rm.unpool_by_indices([[[1.0]]], [0], 4), ValueError, r"indices is \(1,\)"),
        ],
    ),
    Case(
        lambda x: rm.RoiPool2d(2, 3, 0.5)(x, ROIS),
        lambda x: regions_pooled(x, ROIS, 2, 3, 0.5),
        [(2, 3, 5, 6)],
        "roi_pool2d",
        distinct,
        [
            (lambda: rm.roi_pool2d(IMAGE, [[0, 0, 1, 1]]), ValueError, r"\(R, 5\)"),
            (lambda: rm.roi_pool2d(IMAGE, [[1, 0, 0, 1, 1]]), IndexError, "sample 1"),
            (lambda: rm.roi_pool2d(IMAGE, [[0, 0, 0, np.nan, 1]]), ValueError, "NaN"),
            (lambda: rm.roi_pool2d(IMAGE, ROIS, spatial_scale=0), ValueError, "spatial_scale"),
        ],
    ),
    Case(
        rm.Upsample((2, 1.5)),
        lambda x: resized(x, (6, 7), "nearest"),
        [(0, 2, 3, 5), (2, 4, 3, 5)],
        "upsample_nearest",
        errors=[
            (lambda: rm.upsample(IMAGE, mode="cubic"), ValueError, "mode must be"),
            (lambda: rm.upsample(IMAGE, 2, 8), ValueError, "only one"),
            (lambda: rm.upsample(IMAGE, -1), ValueError, "scale is -1"),
            (lambda: rm.upsample(IMAGE, 0.1), ValueError, r"new size is \[0, 0\]"),
        ],
    ),
    Case(
        lambda x: tuple(rm.upsample(x, None, (7, 2), "linear", flag) for flag in (False, True)),
        lambda x: tuple(resized(x, (7, 2), "linear", flag) for flag in (False, True)),
        [(2, 3, 3, 7)],
        "upsample_linear",
    ),
]
