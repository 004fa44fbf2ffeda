"""A graph keeps what a plain array held at each use, and overlapping parts of it only once."""

import tracemalloc

import numpy as np
import pytest

import renomlike as rm
from renomlike.cpu import snapshots

from ..helpers import assert_close

PARTS = {
    "prefixes": lambda w, i: w[:i],
    "reversed": lambda w, i: w[i::-1],
    "windows": lambda w, i: w[i // 2 : i // 2 + 300, ::-1],
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", PARTS)
def test_overlapping_parts_share_a_copy(name, order, dtype):
    w, h = np.random.rand(1000, 50).astype(dtype, order), rm.Variable(np.ones(50))
    parts = [PARTS[name](w, i) for i in range(100, 1000, 10)]
    expected = sum(part.sum(0) for part in parts)
    (w @ h).sum()  # Whatever is loaded on first use is not counted.
    tracemalloc.start()
    try:
        loss = sum((part @ h).sum() for part in parts)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < sum(part.size for part in parts)  # A quarter of their bytes as float32.
    w[...] = 0
    assert_close(loss.grad().get(h), expected)
    assert id(w) not in snapshots._held


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("size", [5_000, 600_001])
def test_data_with_gaps_are_copied_once_until_they_change(size, dtype):
    data = np.ones(size, dtype)
    data[::7] = np.nan
    first = snapshots.snapshot(data, data)
    assert snapshots.snapshot(data, data) is first
    data[-1] = 2
    assert snapshots.snapshot(data, data)[-1] == 2 != first[-1]


def test_writes_between_uses_are_seen():
    w, h = np.random.rand(400, 50), rm.Variable(np.ones(50))
    loss, expected = 0, 0
    for i in range(100, 400, 10):
        w[i - 5] = i
        loss, expected = loss + (w[:i] @ h).sum(), expected + w[:i].sum(0)
    assert_close(loss.grad().get(h), expected)


def test_data_that_come_again_keep_one_copy_while_they_live(float64):
    x, before = np.random.rand(4000, 50), len(snapshots._kept)
    gradient = rm.grad(lambda w, x: np.sum(x @ w))
    for step in range(6):
        x[-1] += step % 2
        assert_close(gradient(np.ones(50), x), x.sum(0))
    assert len(snapshots._kept) == before + 1
    del x
    assert len(snapshots._kept) == before
