"""Large masks and ids from the GPU: NumPy's own values, quick to use and never stale."""

import operator
import pickle

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import runtime
from renomlike.ops.math import pinned

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.fixture
def values():
    values = np.random.randn(256, 256).astype(np.float32)
    values[0, :4] = 0.1, np.nan, np.inf, -0.0
    return values


def test_masks_are_numpys_and_are_not_uploaded(values, monkeypatch):
    x = rm.Variable(values).to_gpu()
    monkeypatch.setattr(runtime, "upload", None)
    for test in lambda x: x > 0, lambda x: x == 0.1, lambda x: ~((x > -1) & (x < 1)), np.isnan:
        mask = test(x)
        assert mask.dtype == bool and not isinstance(mask, rm.Node)
        np.testing.assert_array_equal(mask, test(values))
        y = np.where(mask, 2 * x, 0.5 * x)
        assert_close(y.sum().grad().get(x), np.where(test(values), 2, 0.5))
        assert (mask * (x > 9)).sum() == (test(values) & (values > 9)).sum()


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("name", ["sum", "mean", "any", "all"])
def test_counts_of_a_mask_are_numpys(name, axis):
    values = np.random.randn(4, 1 << 15, 3).astype(np.float32)
    mask, function = rm.Node(values) * 1 > -0.5, getattr(np, name)
    for count in (
        lambda m: getattr(m, name)(axis),
        lambda m: function(m[1:].T, axis, keepdims=True),
        lambda m: function(m, axis, where=values < 1) if axis is None else 0,
    ):
        np.testing.assert_array_equal(count(mask), count(values > -0.5), strict=True)
    with pytest.raises(np.exceptions.AxisError):
        function(mask, 3)


def test_wider_numbers_compare_as_in_numpy(values):
    wide = np.float64(0.1)
    np.testing.assert_array_equal(rm.Node(values) * 1 == wide, values == wide)


@pytest.mark.parametrize(
    "write",
    [
        lambda mask: operator.setitem(mask, 1, True),
        lambda mask: operator.setitem(mask.T[2], slice(9), True),
        lambda mask: operator.setitem(mask.flat, slice(9), False),
        lambda mask: operator.ior(mask, np.eye(256, dtype=bool)),
        lambda mask: np.logical_not(mask, out=mask),
        lambda mask: np.fill_diagonal(mask, False),
        lambda mask: mask.fill(True),
        lambda mask: mask.sort(),
    ],
)
def test_ops_follow_a_mask_that_was_written_to(values, write):
    x, expected = rm.Node(values) * 1, values > 0
    mask = x > 0
    earlier = np.where(mask, x, 0)
    write(mask), write(expected)
    assert_close(np.where(mask, np.tanh(x) * 0 + 1, 2)[1:], np.where(expected, 1, 2)[1:])
    assert_close(earlier, np.where(values > 0, values, 0))


def test_what_is_made_from_a_mask_can_be_written_to(values):
    mask = rm.Node(values) * 1 > 0
    for made in np.roll(mask, 1), pickle.loads(pickle.dumps(mask)):
        assert type(made) is np.ndarray and made.flags.writeable
    for made in mask.copy(), mask * 2, mask * 2 > 1, mask.astype("f4"):
        np.random.shuffle(made)
        np.asarray(made)[0] = 1
        assert_close(rm.Node(made), np.array(made))


@pytest.fixture
def places():
    return np.random.uniform(-40, 40, (1 << 16, 2)).astype(np.float32)


ARITHMETIC = {
    "sums": lambda i, m: (i[:, 0] * 80 + i[:, 1])[:, None] + np.arange(3) - 1,
    "wrapping": lambda i, m: (i.astype(np.int32) * 2**30) ^ np.int32(7),
    "division": lambda i, m: i // 7 + i % -3 + (-i & 5) + abs(i),
    "limits": lambda i, m: np.clip(i, -3, 9) + np.maximum(i, 0) + i.clip(5, 2),
    "tests": lambda i, m: ((i > 3) & m[:, :1]) | (i[:, 1:] == np.arange(2)),
    "mask as numbers": lambda i, m: 0.25 * m + 0.75 * (1 - m),
    "narrow": lambda i, m: 1 - m.astype(np.float32) * 0.1,
    "choice": lambda i, m: np.where(m, 1.0, 0) + np.where(i, i, np.float32(2)),
    "layouts": lambda i, m: (i.T * 2).T + i.copy() * i[:, :1] - (i[::2, 0] * i[1::2, 1]).max(),
    "sum of masks": lambda i, m: m + m[:, ::-1].copy() * True,
}


@pytest.mark.parametrize("function", ARITHMETIC.values(), ids=ARITHMETIC)
def test_arithmetic_on_ids_and_masks_is_numpys_and_stays_on_the_device(function, places):
    x = rm.Node(places) * 1
    found = function(x.astype(int), x > 0)
    assert isinstance(found, pinned.PinnedArray)
    expected = function(places.astype(int), places > 0)
    np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def test_what_the_device_would_get_wrong_is_left_to_numpy(places):
    ids, expected = (rm.Node(places) * 1).astype(np.int32), places.astype(np.int32)
    np.testing.assert_array_equal(ids < 2**40, expected < 2**40)
    np.testing.assert_array_equal(ids[::-1] + np.uint64(1), expected[::-1] + np.uint64(1))
    np.testing.assert_array_equal(np.datetime64(9, "D") + ids, np.datetime64(9, "D") + expected)
    assert not (ids + np.int64(2**60) == np.uint64(2**60 + 77)).any()
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        ids // 0
    with pytest.raises(OverflowError):
        ids + 2**40


def test_a_grid_is_looked_up_with_no_upload(places, monkeypatch):
    def results(grid, x):
        i = x.astype(int)
        y = grid[i[:, 0], i[:, 1] + 1] * (x > 0)[:, 0] + rm.lookup(i[:, 0] % 3, grid)[:, 0]
        return y, (y * y).sum().grad().get(grid)

    grid = rm.Variable(np.random.randn(41, 41))
    with rm.cuda.disable_cuda():
        expected = results(grid, rm.Node(places))
    grid, x = grid.to_gpu(), rm.Node(places) * 1
    monkeypatch.setattr(runtime, "upload", None)
    for value, reference in zip(results(grid, x), expected, strict=True):
        assert_close(value, reference, 1e-4)


def test_ids_may_be_written_to_as_soon_as_they_are_used(places):
    table, ids = np.random.randn(50), (rm.Node(places) * 1).astype(int)
    before = rm.Node(table)[ids]
    np.asarray(ids)[:] = 3
    assert_close(before, table[places.astype(int)])
    assert_close(rm.Node(table)[ids], np.full(ids.shape, table[3]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("bad", [50, np.nan])
def test_a_bad_id_is_refused_at_once(places, bad, dtype):
    places[7, 1] = bad
    ids = (rm.Node(places) * 1).astype(dtype)
    with pytest.raises(IndexError, match="index: index .* axis of size 50"):
        rm.Node(np.ones(50))[ids]


def test_labels_with_an_ignored_one_are_uploaded_once(monkeypatch):
    values = np.arange(pinned.LEAST) % 3 - 1
    labels, x = (rm.Node(values) * 1).astype(int), np.random.randn(len(values), 2)
    expected = rm.softmax_cross_entropy(x[values >= 0], values[values >= 0])
    copies, copy = [], pinned.PinnedArray._device_copy
    monkeypatch.setattr(pinned.PinnedArray, "_device_copy", lambda a: copies.append(a) or copy(a))
    assert_close(rm.softmax_cross_entropy(x, labels, ignore_label=-1), expected)
    assert len(copies) == 1


def test_ids_for_whole_rows_are_uploaded_as_they_are(monkeypatch):
    x, ids = np.random.randn(4, 9, 300), np.random.randint(0, 9, (4, 5, 1))
    node, sizes, upload = rm.Node(x).to_gpu(), [], runtime.upload
    monkeypatch.setattr(runtime, "upload", lambda a: sizes.append(a.size) or upload(a))
    assert_close(np.take_along_axis(node, ids, 1), np.take_along_axis(x, ids, 1))
    assert sizes == [ids.size]
