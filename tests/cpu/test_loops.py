"""The loops that are written out, and the ways round BLAS, give what plain NumPy gives."""

import functools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import renomlike as rm
from renomlike.cpu import axis, copies, jit, matmul

from ..helpers import assert_close
from ..ops.cases.conv import slow_conv
from ..ops.nn.test_conv import check_bilinear, problems

pytest.importorskip("numba")
randn = np.random.standard_normal


@settings(max_examples=40)
@given(problems(), st.integers(1, 2))
def test_depthwise_convolution(float64, monkeypatch, problem, multiplier):
    monkeypatch.setattr(jit, "_WORTHWHILE", 1)
    (samples, _, *size), (_, _, *kernel), how = problem
    room = np.add(size, np.multiply(2, how["padding"]))
    assume(np.all(room > np.multiply(how["dilation"], np.subtract(kernel, 1))))
    ops = (functools.partial(f, **how | {"groups": 3}) for f in (rm.conv, slow_conv))
    check_bilinear(*ops, randn((samples, 3, *size)), randn((3 * multiplier, 1, *kernel)))


@given(st.permutations(range(4)), st.sampled_from([1, 1, 2, -1]), st.sampled_from("fd"))
def test_row_major_copies(order, step, dtype):
    x = randn((3, 37, 21, 68)).astype(dtype)[..., ::step].transpose(order)
    y = copies.row_major(x)
    assert y.flags.c_contiguous and np.array_equal(y, x)


@pytest.mark.parametrize("stack", [(), (2,)])
@pytest.mark.parametrize(("m", "k", "n"), [(4099, 64, 3), (4096, 9, 80), (1001, 300, 40)])
def test_a_narrow_product_in_blocks(stack, m, k, n):
    a, b = randn((*stack, m, k + 1))[..., 1:], randn((*stack, k, n))
    out = np.full((m, *stack, n), np.nan).swapaxes(0, -2)
    assert_close(matmul.matmul_into(out, a, b), a @ b, 1e-12)


@pytest.mark.parametrize(("m", "k", "n"), [(3, 3, 3), (4, 4, 1), (1, 50, 1)])
def test_many_tiny_products(m, k, n):
    a, b = randn((70, 60, m, k)), randn((60, n, k)).mT
    assert_close(matmul.matmul(a, b), a @ b, 1e-12)


@pytest.mark.parametrize("view", [(1, 3000, 1), (30, 100, 1), (5, 100, 6)], ids=str)
def test_sorting_is_stable(view):
    values = [0, -0.0, 1, -1, 1e-40, -1e-40, np.inf, -np.inf, np.nan, -np.nan, *randn(20)]
    x = np.random.choice(np.float32(values), view)
    assert np.array_equal(axis.sorting_ids(x, view), np.argsort(x, 1, stable=True))


@pytest.mark.parametrize("view", [(1, 5000, 1), (3, 700, 2), (900, 2, 1)])
def test_floats_that_differ_only_in_their_last_bits_are_sorted(view):
    x = np.random.choice([-1, 1, 3, 0, -0.0, np.inf, -np.inf, np.nan], view)
    x *= 1 + np.random.randint(20, size=view) * np.finfo(float).eps
    order = np.argsort(x, 1, stable=True)
    assert np.array_equal(axis.sorting_ids(x, view), order)
    assert np.array_equal(axis.smallest_ids(x, view, 2), order[:, :2])


@pytest.mark.parametrize("view", [(1, 30, 5000), (20_000, 7, 1), (1, 9000, 20)], ids=str)
def test_the_first_extreme_is_found_and_nan_beats_all(view):
    x = np.random.choice(np.float32([np.nan, np.inf, -np.inf, -0.0, *[0, 1, -1] * 30]), view)
    for sign, find in (1, np.argmax), (-1, np.argmin):
        assert np.array_equal(axis.extreme_ids(x, view, sign), find(x, 1, keepdims=True))


@pytest.mark.parametrize(
    ("x", "w", "how"),
    [
        ((2, 50, 21, 20), (70, 50, 3, 3), {"padding": 1}),
        ((3, 64, 30, 30), (64, 32, 1, 1), {"stride": 2, "groups": 2}),
        ((2, 3, 2000), (32, 3, 7), {"stride": 3, "dilation": 2, "padding": 9}),
        ((2, 3, 9, 8), (4, 3, 3, 2), {"padding": (30, 11), "stride": (1, 4), "dilation": 2}),
        ((2, 4, 5), (4, 1, 2), {"padding": 61, "stride": 20, "groups": 4}),
    ],
)
def test_convolution_over_several_blocks_panels_and_parts(float64, x, w, how):
    ops = (functools.partial(f, **how) for f in (rm.conv, slow_conv))
    check_bilinear(*ops, randn(x), randn(w))


@pytest.mark.parametrize("use_numba", [True, False])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((2, 9, 20, 15), (40, 33)), ((3, 1, 50, 40), (11, 90)), ((2, 3, 200, 4), (7, 130))],
)
def test_resizing(use_numba, shape, size):
    def matrix(old, new):
        at = (np.arange(new) + 0.5) * old / new - 0.5
        return np.array([np.interp(at, range(old), row) for row in np.eye(old)])

    rm.config.set(use_numba=use_numba)
    values, dy = randn(shape), randn(shape[:2] + size)
    rows, columns = map(matrix, shape[2:], size)
    y = rm.upsample(x := rm.Variable(values), size=size, mode="linear")
    assert_close(y, rows.T @ values @ columns)
    assert_close(y.grad(dy).get(x), rows @ dy @ columns.T)


@pytest.mark.parametrize("view, k", [((3, 500, 1), 7), ((2, 300, 3), 1), ((2, 20, 2), 9)])
def test_the_smallest_are_the_first_of_a_stable_sort(view, k):
    x = np.random.choice([-np.inf, -0.0, 0, np.nan, *range(200)], view).astype(np.float32)
    x[0, 3:] = np.nan
    assert np.array_equal(axis.smallest_ids(x, view, k), np.argsort(x, 1, stable=True)[:, :k])


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [
        ((2, 9, 20, 15), (3, 3), (2, 1), (1, 1)),
        ((3, 1, 40, 41), (2, 3), (3, 4), (0, 1)),
        ((2, 3, 4, 400), (1, 75), (1, 15), (0, 20)),
        ((2, 12, 2, 300), (2, 75), (1, 1), (1, 0)),
    ],
)
def test_average_pooling(shape, kernel, stride, padding):
    def windows(image, fill):
        padded = np.pad(image, [(0, 0), (0, 0), *[(p, p) for p in padding]], constant_values=fill)
        return sliding_window_view(padded, kernel, (2, 3))[:, :, :: stride[0], :: stride[1]]

    values = randn(shape)
    values[0, 0, 1, 2] = np.inf
    y = rm.average_pool2d(x := rm.Variable(values), kernel, stride, padding)
    np.testing.assert_allclose(y.as_ndarray(), windows(values, 0).mean((4, 5)), atol=1e-6)
    dy, ids = randn(y.shape), windows(np.arange(x.size).reshape(shape), x.size)
    shares = np.broadcast_to(dy[..., None, None] / np.prod(kernel), ids.shape)
    sums = np.bincount(ids.ravel(), shares.ravel(), x.size + 1)
    assert_close(y.grad(dy).get(x), sums[:-1].reshape(shape))


@pytest.mark.parametrize("shape", [(3000, 2), (700, 9)])
@pytest.mark.parametrize("along", [0, 1])
def test_products_and_running_sums_of_tall_arrays(shape, along):
    values = 1 + randn(shape) / 99
    y = np.prod(x := rm.Variable(values), along)
    assert_close(y, values.prod(along))
    assert_close(y.grad(1).get(x), values.prod(along, keepdims=True) / values)
    sums = np.cumsum(x, along)
    assert_close(sums, values.cumsum(along))
    assert_close(sums.grad(values).get(x), np.flip(np.flip(values).cumsum(along)))


@pytest.mark.parametrize("place", [None, 0, 1 << 20, -1])
def test_large_buffers_are_compared_to_the_last_bit(place):
    values = np.random.randint(0, 256, (1 << 21) + 5, np.uint8)
    kept = bytearray(values.data)
    if place is not None:
        values[place] ^= 1
    assert copies.is_copy(kept, values.data) == (place is None)
