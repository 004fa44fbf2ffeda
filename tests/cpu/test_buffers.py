"""Recycled host memory is handed out again only when nothing can see it."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cpu import buffers

SHAPE, DTYPE = (300, 1000), np.dtype(np.float32)


@pytest.mark.parametrize(
    "keep",
    [
        lambda a: a,
        lambda a: a.T[5:][::2],
        lambda a: a.view(np.uint8).ravel(),
        lambda a: rm.Node._adopt(a),
        lambda a: np.asarray(rm.Node._adopt(a)),
        np.from_dlpack,
        memoryview,
    ],
)
def test_a_block_returns_only_when_its_last_view_dies(keep):
    array = buffers.empty(SHAPE, DTYPE)
    address, view = array.ctypes.data, keep(array)
    del array
    other = buffers.empty(SHAPE, DTYPE)
    assert other.ctypes.data != address
    del view
    assert buffers.empty(SHAPE, DTYPE).ctypes.data == address


def test_recycled_zeros_are_zero_and_the_layout_is_kept():
    buffers.empty(SHAPE, DTYPE).fill(1)
    assert not buffers.zeros(SHAPE, DTYPE).any()
    image = np.empty((8, 30, 30, 16), DTYPE).transpose(0, 3, 1, 2)
    assert buffers.empty_like(image).strides == image.strides


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_KEPT", 1 << 22)
    for rows in range(300, 330):
        buffers.empty((rows, 1000), DTYPE)
    assert 0 < sum(len(block) for blocks in buffers._free.values() for block in blocks) <= 1 << 22


@pytest.mark.parametrize("use_numba", [True, False])
def test_large_relu_keeps_nan_and_stops_the_gradient_at_zero(use_numba):
    rm.config.set(use_numba=use_numba)
    values = np.resize(np.array([-1, 0, 2, np.nan], DTYPE), SHAPE)
    x, dy = rm.Variable(values), np.random.rand(*SHAPE).astype(DTYPE)
    y = rm.relu(x.T)
    np.testing.assert_array_equal(y.as_ndarray(), np.maximum(values, 0).T)
    np.testing.assert_array_equal(y.grad(dy.T).get(x), dy * (values > 0))


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((3, 5, 600), (2,)),
        ((4, 9, 12, 18), (2, 3)),
        ((4, 33, 8, 6), (2, 2)),
        ((4, 33, 7, 9), (2, 2)),
        ((2, 4, 6, 12, 12), (2, 3, 2)),
    ],
)
def test_tiling_max_pools_agree_with_and_without_numba(shape, kernel):
    x = rm.Variable(np.random.choice([-np.inf, -1, 0, 1, np.nan], shape))
    results = []
    for use_numba in (True, False):
        rm.config.set(use_numba=use_numba)
        y = rm.max_poolnd(x, kernel, kernel, 0)
        results.append((y.as_ndarray(), y.grad(np.arange(y.size).reshape(y.shape)).get(x)))
    for fast, plain in zip(*results, strict=True):
        np.testing.assert_array_equal(fast, plain)


def test_numpy_in_blocks_gives_what_it_gives_in_one_piece(monkeypatch, float64):
    rm.config.set(use_numba=False)
    model = rm.Sequential(
        [rm.BatchNormalize(mode="feature"), rm.MaxPool2d(3, 1, 2), rm.AveragePool2d(2, 0, 2)]
    )
    x, results = rm.Variable(np.random.randn(5, 4, 16, 16)), []
    for cached in (1 << 30, 1):
        monkeypatch.setattr(buffers, "_CACHED", cached)
        y = model(x)
        results.append((y.as_ndarray(), rm.sum(y * y).grad().get(x)))
    for whole, pieces in zip(*results, strict=True):
        np.testing.assert_allclose(pieces, whole, rtol=0, atol=1e-12)


def test_shapes_that_keep_changing_share_blocks(monkeypatch):
    monkeypatch.setattr(buffers, "_free", {})
    for rows in range(300, 600):
        assert buffers.empty((rows, 1000), DTYPE).shape == (rows, 1000)
    assert sum(map(len, buffers._free.values())) <= 10
