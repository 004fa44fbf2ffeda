"""Mapped integers and truth values keep the values and the types that NumPy gives each example."""

import sys

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .test_vmap import IDS, W, X, assert_all_close, looped


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, i: x[np.arange(5), i],
        lambda x, i: x[i[0]],
        lambda x, i: x[:, i[:2]],
        lambda x, i: x[None, ..., i[1]],
        lambda x, i: rm.constant(W)[i] * x[:, :2],
        lambda x, i: np.take_along_axis(x, i[:, None], 1),
        lambda x, i: rm.index_set(x, i[0], 7.0),
        lambda x, i: rm.index_add(x, i, x),
        lambda x, i: np.where(x > 0, x, i[:, None] * 2),
        lambda x, i: np.where((x > 0) & ~(x > 1), x, 0).sum() / np.count_nonzero(i >= 0),
        lambda x, i: x[np.argmax(x[:, 0])],
        lambda x, i: x[np.argsort(x[:, 1])],
        lambda x, i: (x.argmax(1) == i).mean(),
        lambda x, i: i + 1,
        lambda x, i: i.astype(float) * x[:, 0],
        lambda x, i: np.zeros_like(x) + x.shape[0] + len(x),
        lambda x, i: np.stack([row @ W for row in x]),
        lambda x, i: rm.softmax_cross_entropy(x, i),
        lambda x, i: rm.softmax_cross_entropy(x, i, ignore_label=1),
        lambda x, i: rm.attention(*[x[None, None]] * 3, mask=i > 0),
        lambda x, i: rm.attention(*[x[None, None]] * 3, lengths=i[:1] + 1, causal=True),
        lambda x, i: rm.rotary(x[None, None, :, :2], i),
        lambda x, i: np.piecewise(x, [x > 0], [lambda part: part * x[0, 0], np.sin]),
        lambda x, i: np.choose(i, x.T),
        lambda x, i: x.copy(),
        lambda x, i: 3.0,
    ],
)
def test_mapped_indices_and_truth_values(fun, device, float64):
    assert_all_close(rm.vmap(fun)(X, IDS), looped(fun, map(rm.Node, X), IDS))


@pytest.mark.parametrize("count", [np.sum, np.mean, np.cumsum, lambda x: x.sum(0)])
def test_counts_keep_numpys_types(count):
    found = rm.vmap(lambda x: count(x > 0) * np.pi)(X)
    assert_close(found, np.stack([count(x > 0) * np.pi for x in X]), 1e-15)


@pytest.mark.parametrize(
    "fun",
    [
        lambda i: i % 2 + i // 3,
        lambda i: np.maximum(i, 5).clip(0, 2**25 + 3),
        lambda i: 1.1 ** (i % 5),
        lambda i: i @ X[0],
        lambda i: i[i[0] % 5] + i[[1, 0]] + np.take(i, i[:2] % 5),
        lambda i: np.prod(np.pad(i, 1)[1:3]),
        lambda i: np.zeros_like(i) + i.copy(),
    ],
)
def test_mapped_integers_are_not_rounded(fun):
    found, (expected,) = rm.vmap(fun)(IDS + 2**25 + 1), looped(fun, IDS + 2**25 + 1)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, 1e-13)


@pytest.mark.parametrize(
    "read",
    [
        lambda a, b: np.all([a, b], 0),
        lambda a, b: np.logical_or.reduce([a, b]),
        lambda a, b: np.r_[0, np.cumsum(a)],
        lambda a, b: np.r_[a[:1], b[1:]],
        lambda a, b: np.int32(a),
    ],
)
def test_masks_and_ids_cannot_be_read_as_plain_arrays(read, device):
    with pytest.raises(TypeError, match="use a & b"):
        rm.vmap(lambda x: x * read(x > 0, x < 1))(X[0])


PICKED = [
    lambda i: ~i[[2, 0]],
    lambda i: np.repeat(i, [2, 0, 1, 0, 0]) ^ 5,
    lambda i: np.take(i + 2**40, [1]) - 2**40,
    lambda i: ~(i > 1)[[0, 0, 3]],
    lambda i: i[i[:2]] ^ 5,
    lambda i: np.take(i, i > 1),
]


@pytest.mark.parametrize("fun", PICKED)
def test_picked_integers_stay_integers(fun, device):
    np.testing.assert_array_equal(rm.vmap(fun)(IDS), *looped(fun, IDS), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fun", PICKED)
def test_picked_integers_in_a_captured_step(fun, gpu):
    step = rm.capture(rm.vmap(fun))
    for ids in IDS, IDS + 1, IDS[::-1]:
        np.testing.assert_array_equal(np.asarray(step(ids)), *looped(fun, ids))


def test_the_result_type_of_mapped_integers():
    fun = rm.vmap(lambda i: i.astype(np.result_type(i, np.int16)))
    assert fun(IDS.astype(np.uint8)).dtype == fun(IDS > 0).dtype == np.int16


@pytest.mark.parametrize("update", [rm.index_set, rm.index_add])
def test_several_values_go_to_a_mapped_mask(update, device, float64):
    def fun(x):
        return update(x, x > np.median(x), x[:2] ** 2)

    assert_all_close(rm.vmap(fun)(X[..., 0]), looped(fun, X[..., 0]))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
@pytest.mark.parametrize("ufunc", [np.minimum, np.maximum])
def test_running_extremes_of_mapped_integers(ufunc, dtype):
    rows = np.array([[3, 0, 200, 1], [0, 5, 0, 7]]).astype(dtype)
    found = rm.vmap(lambda row: ufunc.accumulate(row))(rows)
    np.testing.assert_array_equal(found, ufunc.accumulate(rows, 1), strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
@pytest.mark.parametrize(
    "fun",
    [
        np.linalg.norm,
        np.gradient,
        np.nanmax,
        np.fft.fft,
        lambda i: abs(i) * 1000.0,
        lambda i: i**0.5 + 2 / i - (-i),
        lambda i: np.insert(i, 1, 2.5),
        lambda i: np.dot(i, 3) + np.dot(i, W[:, 0]) + np.sum(a=i),
        lambda i: np.append(np.diff(i), np.tril(np.outer(i, i))),
        lambda i: np.interp(i + np.int64(1_700_000_000), [1.7e9, 1.7e9 + 300], [0, 1]),
        lambda i: np.searchsorted([10, 150], i) + np.isin(i, [5, 100]),
        lambda i: np.sort(i).cumsum() + i.std(0) + np.where(i > 9, i, 0.1),
    ],
)
def test_numpy_computes_with_mapped_integers(fun, dtype, device):
    rows = np.array([[[200, 100, 50], [5, 3, 1]]], dtype)
    expected = np.stack([fun(row) for row in rows[0]])
    for found in rm.vmap(fun)(rows[0]), rm.vmap(rm.vmap(fun))(rows)[0]:
        np.testing.assert_allclose(found, expected, 1e-14, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rm.index_set(x, [0], x[1]) * 2,
        lambda x: rm.lookup([1], x) * 2,
        lambda x: x * np.can_cast(x, float),
    ],
)
def test_mapped_bytes_take_the_type_that_one_example_does(device, function):
    images = np.array([[[0], [200], [100]], [[9], [250], [3]]], np.uint8)
    assert_close(rm.vmap(function)(images), np.stack([rm.to_value(function(x)) for x in images]))


def knots(x):
    return np.sort(np.round(x[:, 0]))  # They tie, with each other and with rounded values.


BY_POSITIONS = [
    lambda x, i: (x.argmax(), np.argmin(x, 1), np.argsort(x, 0), rm.argmax(x, -1), x.astype(int)),
    lambda x, i: np.unravel_index(x.argmax(), x.shape),
    lambda x, i: [np.searchsorted(knots(x), np.round(x), side) for side in ("left", "right")],
    lambda x, i: (np.searchsorted(knots(x), 0.5), np.searchsorted(np.cumsum(i), np.arange(7))),
    lambda x, i: np.searchsorted(np.sort(np.where(i, x[:, 0], np.nan)), [1, np.nan], "right"),
    lambda x, i: np.searchsorted(2 * rm.constant(np.arange(-2.0, 2)), x),
    lambda x, i: (np.interp(x, np.sort(x[:, 0]), x[:, 1]), np.interp(x, np.arange(5.0), x[:, 1])),
    lambda x, i: (np.bincount(i, minlength=4), np.bincount(i.astype(np.uint8), x[:, 0], 100)),
    lambda x, i: (rm.segment_sum(x, i, 4), rm.segment_mean(X[0], i, 3)),
    lambda x, i: (np.maximum(rm.segment_max(x, i, 3), -9), rm.segment_softmax(x, i, 3)),
    lambda x, i: [np.take(x, 5 * i - 3, 0, mode=mode) for mode in ("wrap", "clip")],
    lambda x, i: rm.softmax_cross_entropy(x, i, ignore_label=0),
    lambda x, i: rm.softmax_cross_entropy(x.T[None], i[None] * (i[0] > 0), False, ignore_label=0),
]


@pytest.mark.parametrize("fun", BY_POSITIONS)
def test_positions_and_ids_need_no_loop(fun, device, float64, monkeypatch):
    batches = [(X * scale, (IDS + scale) % 3) for scale in (1, 2, 3)]
    expected = [looped(fun, *batch) for batch in batches]
    monkeypatch.setitem(rm.vmap.__globals__, "looped", None)
    for step in rm.vmap(fun), rm.capture(rm.vmap(fun)):
        for batch, results in zip(batches, expected, strict=True):
            assert_all_close(step(*batch), results)
    nested = rm.vmap(rm.vmap(fun))(*map(np.stack, zip(*batches, strict=True)))
    assert_all_close(nested, map(np.stack, zip(*expected, strict=True)))


def test_a_search_compares_in_the_wider_type(device):
    tables = np.float32([[0.1, 0.2], [0, 0.1]])
    found = rm.vmap(lambda table: np.searchsorted(table, [0.1], "right"))(tables)
    assert found.tolist() == [[0], [1]]


def test_an_id_out_of_range_stays_out_of_the_other_examples():
    with pytest.raises(IndexError, match="index 2 is out of bounds; use 0 to 1"):
        rm.vmap(lambda x, i: rm.segment_sum(x, i, 2))(X, IDS)
    assert rm.vmap(lambda i: np.bincount(i, minlength=2))(np.array([[2], [2]])).shape == (2, 3)


@pytest.mark.parametrize("far", [2**62, -(2**62), np.uint64(2**63)])
def test_a_huge_id_does_not_wrap_round_into_range(far):
    ids = np.array([[0, far]] * 4, type(far))
    with pytest.raises(IndexError, match=f"index {far} is out of bounds"):
        rm.vmap(lambda x, i: rm.segment_sum(x, i, 2))(np.ones((4, 2)), ids)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("lengths", [None, np.array([[2, 0], [1, 2], [2, 2]])])
def test_ctc_loss_takes_all_the_examples_at_once(reduction, lengths, device, float64, monkeypatch):
    def loss(x, labels, lengths):
        return np.sum(rm.ctc_loss(x, labels, [5, 4], lengths, reduction=reduction) ** 2)

    x, labels = np.random.randn(3, 2, 5, 4), np.random.randint(1, 4, (3, 2, 2))
    step = rm.value_and_grad(loss)
    each = [step(x[i], labels[i], None if lengths is None else lengths[i]) for i in range(3)]
    monkeypatch.setattr(sys.modules["renomlike.transforms.batching.vmap"], "looped", None)
    for found, expected in zip(
        rm.vmap(step)(x, labels, lengths), zip(*each, strict=True), strict=True
    ):
        assert_close(found, np.stack(expected), 1e-10)


def test_a_plain_table_gets_a_hint():
    for fun in lambda i: W[i], lambda i: np.take(W, i):
        with pytest.raises((IndexError, TypeError), match=r"rm.constant\(table\)"):
            rm.vmap(fun)(IDS)


@pytest.mark.parametrize(
    "fun",
    [
        lambda shared, x, i: np.roll(shared, i[0]),
        lambda shared, x, i: np.delete(shared, i[0], 0),
        lambda shared, x, i: np.quantile(shared, 1 / (1 + x[0, 0] ** 2)),
        lambda shared, x, i: np.piecewise(shared, [x[:3, :2] > 0], [np.sin, np.cos]),
    ],
)
def test_an_ops_result_may_come_before_the_mapped_argument(fun, device, float64):
    shared = rm.Variable(W) * 2
    expected = looped(lambda x, i: fun(2 * W, x, i), X, IDS)
    assert_all_close(rm.vmap(fun, (None, 0, 0))(shared, X, IDS), expected)


def test_a_count_may_have_the_narrow_type_of_the_ids():
    ids = np.array([[0, 99, 99], [5, 5, 7], [1, 2, 3]], np.uint8)
    count, expected = ids.max() + 1, np.eye(100)[ids].sum(1)
    assert np.array_equal(rm.vmap(lambda i: np.bincount(i, minlength=count))(ids), expected)
    assert np.array_equal(rm.vmap(lambda i: rm.segment_sum(np.ones(3), i, count))(ids), expected)


def test_a_type_is_asked_for_by_keyword():
    y = rm.vmap(lambda x: x * np.can_cast(from_=x, to=np.float64))(np.ones(2))
    assert_close(y, [1, 1])
