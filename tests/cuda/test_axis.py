"""Sorting and running sums, at the sizes where their kernels divide the work differently."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize(
    "shape", [(70, 3, 1), (5, 333, 1), (1, 40_000, 1), (2, 900, 3), (3, 70, 41)]
)
def test_running_sums(shape):
    x, dy = rm.Variable(np.random.randn(*shape)), np.random.randn(*shape)
    y = np.cumsum(x, 1)
    assert_close(y, np.cumsum(x.as_ndarray(), 1, np.float64))
    assert_close(y.grad(dy).get(x), np.cumsum(dy[:, ::-1], 1)[:, ::-1])


@pytest.mark.parametrize("shape", [(70, 3, 1), (1, 40_000, 1), (3, 70, 41)])
def test_running_maxima(shape):
    values, dy = np.random.randint(-900, -9, shape), np.random.randn(*shape)
    x, expected = rm.Variable(values), np.zeros(shape)
    y = np.maximum.accumulate(x, 1)
    assert_close(y, np.maximum.accumulate(values, 1))
    for i, k in np.ndindex(shape[::2]):
        best = np.maximum.accumulate(values[i, :, k])
        np.add.at(expected[i, :, k], np.searchsorted(best, best), dy[i, :, k])
    assert_close(y.grad(dy).get(x), expected, 1e-4)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape",
    [(9, 1, 2), (700, 3, 1), (40, 9, 1), (3, 333, 2), (2, 4352, 1), (1, 4353, 2), (2, 20_001, 1)],
)
def test_sorting_is_stable_and_puts_nan_last(shape, precision):
    rm.config.set(precision=precision)
    values = np.random.choice([-np.inf, -2, -0.5, -0.0, 0, 1e-40, 3, np.inf, np.nan], shape)
    x, dy = rm.Variable(values), np.random.randn(*shape)
    y, expected = np.sort(x, 1), np.empty(shape)
    np.testing.assert_array_equal(y.as_ndarray(), np.sort(x.as_ndarray(), 1))
    np.put_along_axis(expected, np.argsort(values, 1, stable=True), dy, 1)
    assert_close(y.grad(dy).get(x), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_sorting_lines_of_any_length(dtype):
    for n in (*range(1, 40), 255, 1000, 2177, 9000):
        values = np.random.randn(3, n).astype(dtype)
        values[:, ::7] *= 0
        expected = np.sort(values.astype(np.float32), stable=True)
        found = np.sort(rm.Node(values).astype(dtype)).as_ndarray().astype(np.float32)
        assert found.tobytes() == expected.tobytes()  # The sign of each 0 too.


@pytest.mark.parametrize("shape", [(300, 1), (70, 5), (3, 77), (1, 4100), (2, 70_001)])
def test_running_products(shape, float64):
    values, dy = np.exp(0.1 * np.random.randn(*shape)), np.random.randn(*shape)
    values[::2, shape[1] // 2] = 0

    def results():
        x = rm.Variable(values)
        y = np.cumprod(x, 1)
        return y, y.grad(dy).get(x)

    with rm.cuda.disable_cuda():
        expected = results()
    for value, reference in zip(results(), expected, strict=True):
        assert_close(value, reference, 1e-10)


@pytest.mark.parametrize("shape, k", [((2, 2500, 1), 3), ((1, 4100, 2), 300)])
def test_the_largest_of_long_lines_keep_their_order(shape, k):
    x = np.random.randint(900, size=shape).astype(np.float32)
    x[0, 2:, 0] = np.nan
    ids = rm.top_k(x, k, axis=1)[1].new_array()
    np.testing.assert_array_equal(ids, np.argsort(-x, 1, stable=True)[:, :k])
