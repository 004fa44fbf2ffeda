"""Cases of a few ops each, which are slow or quick only together."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

import renomlike as rm

from .cases import Case, family


def _whole(x):
    return x.long() if torch.is_tensor(x) else x.astype(int)


def _interpolated(xp, table, x):
    places = (len(table) - 2) / (1 + xp.exp(-x))
    below = xp.floor(places)
    ids, share = _whole(below), places - below
    return (1 - share) * table[ids] + share * table[ids + 1]


def _appended(xp, x):
    rows = x[:1]
    for row in x[1:]:
        rows = xp.concatenate([rows, (row + rows.mean(0))[None]])
    return rows


@family
def idioms(draw):
    shape = rows, columns = draw.matrix()
    table_and_places = [(draw.between(30, 3000),), (draw.rest(4),)]
    yield Case("computed ids", table_and_places, _interpolated, only_float32=True)
    yield Case(
        "mask as numbers", [shape], lambda xp, x: x * (0.9 * (x > 0) + 0.1), only_float32=True
    )
    few = draw.between(2, 60)
    yield Case("few groups", [(few,), draw.ids(few, draw.rest(4))], lambda xp, x, ids: x[ids])
    batch = draw.rest(200, columns)
    yield Case(
        "rows of each sample",
        [(batch, 200, columns), draw.ids(200, batch, 50, 1)],
        lambda x, ids: np.take_along_axis(x, ids, 1),
        lambda x, ids: torch.take_along_dim(x, ids, 1),
    )
    yield Case("appending", [(60, draw.rest(60, 16))], _appended)
    width = draw.between(64, 1024)
    yield Case(
        "frames",
        [(16, draw.rest(16, 2) + width)],
        lambda x: 2 * sliding_window_view(x, width, 1)[:, :: width // 2],
        lambda x: 2 * x.unfold(1, width, width // 2),
    )
    blur = [draw.images(1), np.full((1, 1, 1, draw.between(5, 15)), 0.1, np.float32)]
    yield Case("fixed filter", blur, rm.conv, functional.conv2d, only_float32=True)
    weight = columns, draw.between(64, 256)
    data = draw.rng.standard_normal((rows, columns), np.float32)
    yield Case("prepared data", [weight, data], lambda xp, w, x: (x / 2 - 1) @ w, only_float32=True)
