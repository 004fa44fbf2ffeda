import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import cublas

from ...helpers import assert_close

pytestmark = pytest.mark.gpu


@pytest.fixture
def products(gpu, monkeypatch):
    """The (m, k, n) that cuBLAS is given, with even tiny products worth padding."""
    seen, real = [], cublas._multiply

    def multiply(a, b, bias, out):
        seen.append((*a.shape, b.shape[1]))
        real(a, b, bias, out)

    monkeypatch.setattr(cublas, "_multiply", multiply)
    monkeypatch.setattr(cublas, "_LEAST_PADDED_WORK", 1)
    monkeypatch.setattr(cublas, "_WORK_PER_COPIED_VALUE", 1)
    return seen


def dense_step(m, k, n):
    """Small whole numbers, whose products are exact in every precision."""
    x, w, b, dy = (np.random.randint(-2, 3, s) for s in [(m, k), (k, n), (1, n), (m, n)])
    nodes = [rm.Variable(array) for array in (x, w, b)]
    y = rm.linear(*nodes)
    grads = y.grad(dy)
    expected = x @ w + b, dy @ w.T, x.T @ dy, dy.sum(0, keepdims=True)
    for found, values in zip((y, *map(grads.get, nodes)), expected, strict=True):
        assert_close(found, values, 0)


@pytest.mark.parametrize("low", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("sizes", "given"),
    [
        ((9, 10, 16), [(9, 16, 16), (9, 16, 16), (16, 9, 16)]),
        ((9, 16, 10), [(9, 16, 16), (9, 16, 16), (16, 9, 16)]),
        ((9, 16, 24), [(9, 16, 24), (9, 24, 16), (16, 9, 24)]),
    ],
)
def test_unaligned_widths_are_padded_for_the_tensor_cores(sizes, given, low, products):
    with rm.config.using(tf32=True), rm.autocast(low):
        dense_step(*sizes)
    assert products == given


@pytest.mark.parametrize("settings", [{"tf32": False}, {"tf32": True, "workspace_limit": 0}])
def test_no_padding_without_tensor_cores_or_memory(settings, products):
    with rm.config.using(**settings):
        dense_step(9, 10, 16)
    assert products == [(9, 10, 16), (9, 16, 10), (10, 9, 16)]


@pytest.mark.parametrize("low", [None, "bfloat16"])
@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 3, 8), (0, 3, 8)])
def test_a_known_product_is_right_for_other_arrays_and_biases(shape, low, gpu):
    """Later calls skip the checks, so views that lie elsewhere must not pass for the first."""
    for start in (0, 0, 1, 0):
        wide = np.random.randint(-2, 3, (*shape[:-1], 16))
        w, b, dy = (np.random.randint(-2, 3, s) for s in [(8, 4), (1, 4), (*shape[:-1], 4)])
        x = wide[..., start : start + 8]
        for given in rm.Variable(x), (rm.Variable(wide) * 1)[..., start : start + 8]:
            nodes = given, rm.Variable(w), rm.Variable(b)
            with rm.autocast(low):
                y = rm.linear(*nodes)
            grads = y.grad(dy)
            assert_close(y, x @ w + b[0], 0)
            assert_close(grads.get(given), dy @ w.T, 0)
            assert_close(grads.get(nodes[1]), x.reshape(-1, 8).T @ dy.reshape(-1, 4), 0)
