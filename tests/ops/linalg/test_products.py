import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import cublas, products, runtime, thin
from renomlike.cuda.runtime import replay

from ...helpers import assert_close

pytestmark = pytest.mark.gpu


def whole(*shape):
    """Small whole numbers, whose products are exact in every precision."""
    return np.random.randint(-2, 3, shape)


@pytest.fixture
def pitches(gpu, monkeypatch):
    """The bytes between the rows that cuBLAS is given, with even tiny products worth spacing."""
    seen, plans, real = [], {}, cublas._layout
    monkeypatch.setattr(
        cublas, "_layout", lambda x: seen.append(x.leading * x.dtype.itemsize) or real(x)
    )
    monkeypatch.setattr(products, "_plans", lambda: plans)
    monkeypatch.setattr(products, "_LEAST_SPACED_WORK", 1)
    monkeypatch.setattr(products, "_LEAST_USES_OF_A_VALUE", 1)
    return seen


def dense_step(m, k, n, tied=False):
    x, w, b, dy = whole(2, m, k), whole(k, n), whole(1, n), whole(2, m, n)
    nodes = [rm.Variable(array) for array in (x, w.T.copy() if tied else w, b)]
    y = rm.linear(nodes[0], nodes[1].T if tied else nodes[1], nodes[2])
    grads, dw = y.grad(dy), np.tensordot(x, dy, [(0, 1)] * 2)
    expected = x @ w + b, dy @ w.T, dw.T if tied else dw, dy.sum((0, 1))[None]
    for found, values in zip((y, *map(grads.get, nodes)), expected, strict=True):
        assert_close(found, values, 0)


@pytest.mark.parametrize("low", [None, "bfloat16"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("sizes", [(9, 67, 16), (9, 16, 71), (5, 69, 65)])
def test_odd_rows_are_spaced_out_for_the_tensor_cores(sizes, tied, low, pitches):
    with rm.config.using(tf32=True), rm.autocast(low):
        dense_step(*sizes, tied)
    assert pitches and not any(pitch % 16 for pitch in pitches)


@pytest.mark.parametrize("sizes", [(8, 16, 24), (5, 69, 65)])
def test_repeated_products_are_replayed_on_new_values(sizes, pitches):
    replay.forget()
    with rm.config.using(tf32=True):
        for _ in range(8):
            dense_step(*sizes)
    assert any(replay._replays().graphs.values())
    rm.cuda.release_mem_pool()
    assert not replay._replays().graphs


@pytest.mark.parametrize("low", [None, "bfloat16"])
@pytest.mark.parametrize("reduce_sum", [True, False])
def test_cross_entropy_keeps_an_odd_vocabulary_spaced_out(low, reduce_sum, pitches):
    arrays, found = (whole(6, 16) / 4, whole(16, 131) / 4, whole(1, 131)), []
    settings = {"reduce_sum": reduce_sum, "label_smoothing": 0.1, "ignore_label": -1}
    for active in True, False:
        with rm.cuda.use_cuda(active), rm.config.using(tf32=True), rm.autocast(low):
            nodes = [rm.Variable(array) for array in arrays]
            loss = rm.smce(rm.linear(*nodes), [0, 130, -1, 129, 7, 64], **settings)
            found.append([loss, *map(rm.sum(loss * loss).grad().get, nodes)])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 2e-2 if low else 2e-3)
    assert pitches and not any(pitch % 16 for pitch in pitches)


def test_no_spacing_without_tensor_cores(pitches):
    dense_step(9, 67, 71)
    assert set(pitches) == {4 * 67, 4 * 71}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 3, 9, 10), (2, 3, 10, 11)),
        ((2, 1, 9, 10), (3, 10, 1)),
        ((9, 10), (2, 3, 10, 11)),
        ((5, 3, 3), (2, 1, 3, 2)),
        ((2, 9, 1), (1, 12)),
        ((2, 9, 0), (2, 0, 3)),
        ((11, 9, 2), (11, 2, 9)),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_stacks_in_any_layout(a, b, reverse, gpu, monkeypatch):
    monkeypatch.setattr(products, "_MOST_MATRICES", 8)
    arrays, found = [x.T.copy() if reverse else x for x in (whole(*a), whole(*b))], []
    for active in True, False:
        with rm.cuda.use_cuda(active):
            nodes = [rm.Variable(array) for array in arrays]
            y = np.matmul(*(x.T if reverse else x for x in nodes))
            found.append([y, *map(rm.sum(y * y).grad().get, nodes)])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 0)


@pytest.mark.parametrize("low", [None, "bfloat16"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
@pytest.mark.parametrize("k", [96, 97])
def test_a_few_long_products_are_summed_in_runs(k, axes, low, gpu, monkeypatch):
    assert products._runs(thin.Sizes((24,), 16, 100_000, 16, ()), 132) == 20
    assert products._runs(thin.Sizes((24,), 16, 100_003, 16, ()), 132) == 22
    monkeypatch.setattr(products, "_runs", lambda sizes, _: 4 if sizes.k == k else 1)
    a, b, dy = whole(3, k, 12), whole(3, k, 10), whole(3, 12, 10)
    nodes = [rm.Variable(x.transpose(axes).copy()) for x in (a, b)]
    with rm.autocast(low):
        y = nodes[0].transpose(axes).mT @ nodes[1].transpose(axes)
    assert_close(y, a.mT @ b, 0)
    assert_close(y.grad(dy).get(nodes[1]), (a @ dy).transpose(axes), 0)


@pytest.mark.parametrize(("m", "k", "n"), [(1100, 3, 20), (1100, 20, 3), (1100, 20, 1)])
def test_layers_with_few_inputs_or_outputs_need_no_cublas(m, k, n, pitches):
    x, w = rm.Variable(whole(m, k)), whole(k, n)
    assert_close(rm.relu(x @ w), np.maximum(x.as_ndarray() @ w, 0), 0)
    assert not pitches
    dense_step(m, k, n)


@pytest.mark.parametrize("large", [1, 1 << 21])
@pytest.mark.parametrize("shape", [(12, 20), (3, 12, 20)])
def test_products_with_a_vector_by_a_sum_or_by_cublas(shape, large, pitches, monkeypatch):
    monkeypatch.setattr(thin, "_LARGE_MATRIX", large)
    a, v, dy = whole(*shape), whole(20), whole(*shape[:-1])
    nodes = rm.Variable(a), rm.Variable(v)
    y = nodes[0] @ nodes[1]
    expected = a @ v, dy[..., None] * v, np.tensordot(dy, a, dy.ndim)
    for found, values in zip((y, *map(y.grad(dy).get, nodes)), expected, strict=True):
        assert_close(found, values, 0)
    assert bool(pitches) == (large == 1)


def test_autocast_names_float16_on_a_card_without_bfloat16(gpu, monkeypatch):
    monkeypatch.setattr(runtime, "has_bfloat16", lambda: False)
    with pytest.raises(ValueError, match=r'8\.0.*"float16"'):
        rm.autocast("bfloat16")


def test_a_product_for_which_cublas_has_no_algorithm_names_float16(gpu, monkeypatch):
    monkeypatch.setattr(cublas.Plan, "_candidates", lambda plan: {})
    with pytest.raises(ValueError, match="cannot multiply.*bfloat16.*float16"):
        with rm.autocast("bfloat16"):  # No other test has these sizes, so no plan is at hand.
            y = rm.Node(whole(83, 67)) @ rm.Node(whole(67, 59))
        y.as_ndarray()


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
