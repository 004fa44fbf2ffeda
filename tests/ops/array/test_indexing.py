"""Indexing and indexed updates agree with NumPy's, for any index."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import renomlike as rm
from renomlike.cpu import buffers

from ...helpers import assert_close


@st.composite
def indexed(draw):
    """A shape and an index into it, which mixes every kind of item."""
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    count, index, axis = draw(st.integers(0, 3)), [], 0
    while axis < len(shape):
        n, kind = shape[axis], draw(st.sampled_from("slice int array mask none bool".split()))
        if kind in ("none", "bool"):
            index.append(None if kind == "none" else count > 0)
            continue
        if kind == "mask":
            covered = shape[axis : axis + draw(st.integers(1, 2))]
            index.append(draw(hnp.arrays(bool, covered)))
        elif kind == "slice" or n == 0:
            index.append(draw(st.slices(n)))
        else:
            ids = st.integers(-n, n - 1)
            lengths = st.sampled_from([(), (1,), (count,), (2, 1)])
            index.append(draw(ids if kind == "int" else hnp.arrays(int, lengths, elements=ids)))
        axis += index[-1].ndim if kind == "mask" else 1
    if draw(st.booleans()):
        start = draw(st.integers(0, len(index)))
        index[start : start + draw(st.integers(0, 1))] = [...]
    return shape, tuple(index)


def check(shape, index):
    values = np.random.standard_normal(shape)
    x = rm.Variable(values)
    try:
        places = np.arange(values.size).reshape(shape)[index]
    except IndexError:
        with pytest.raises(IndexError):
            x[index]
        return
    new, dy = np.random.standard_normal((2, *np.shape(places)))
    summed = np.bincount(np.ravel(places), np.ravel(dy), values.size).reshape(shape)
    assert_close(x[index], values[index], 0)
    assert_close(x[index].grad(dy).get(x), summed, 1e-12)
    assert_close(rm.index_add(x, index, dy), values + summed, 1e-12)

    expected, writers = values.copy(), np.full(shape, -1)
    expected[index], writers[index] = new, np.arange(new.size).reshape(new.shape)
    v = rm.Variable(new)
    updated = rm.index_set(x, index, v)
    assert_close(updated, expected, 0)
    grads = updated.grad(1)
    assert_close(grads.get(x), (writers < 0) * 1.0, 0)
    assert_close(grads.get(v), np.isin(np.arange(new.size), writers).reshape(new.shape) * 1.0, 0)


@settings(max_examples=300)
@given(indexed())
def test_any_index(float64, example):
    check(*example)


@pytest.mark.gpu
@settings(max_examples=25)
@given(indexed())
def test_any_index_on_the_gpu(gpu, float64, example):
    check(*example)


def test_repeated_indices_add_up_and_later_changes_do_not_count(device):
    x, ids = rm.Variable([10, 20, 30]), np.array([2, 0, 2, 2])
    y = np.sum(x[ids] * [1, 2, 3, 4])
    ids[:] = 1
    assert_close(y.grad().get(x), [2, 0, 8], 0)


def test_a_node_as_an_index(device):
    x, ids = rm.Variable([[1, 2], [3, 4]]), rm.Variable([1, -2, 1])
    y = x[ids * 1, [0, 1, 0]] + x[ids, 0]
    ids.copy_from([0, 0, 0])
    assert_close(y, [6, 3, 6], 0)
    assert_close(np.sum(y).grad().get(x), [[1, 1], [4, 0]], 0)
    for bad in (2, -3, 0.5, np.nan):
        with pytest.raises(IndexError):
            x[rm.Node([bad]) * 1].as_ndarray()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_indices_on_the_device(gpu, dtype):
    x, ids = rm.Variable([4, 5, 6]), rm.GPUValue([2, -3, 2], dtype=dtype)
    y = x[ids] + np.take_along_axis(x, ids, 0) + rm.index_set(x, ids, [1, 2, 3])
    ids[...] = 3
    assert_close(y, [14, 13, 15], 0)
    assert_close(np.sum(y).grad().get(x), [2, 1, 4], 0)
    assert_close(x[rm.GPUValue([True, False, True], dtype=bool)], [4, 6], 0)
    with pytest.raises(IndexError, match="index 3"):
        x[ids].as_ndarray()


@pytest.mark.gpu
def test_a_deterministic_scatter_adds_in_order(gpu):
    rm.config.set(deterministic=True)
    ids, values = np.random.randint(0, 5, 500), np.random.randn(2, 500, 3).astype(np.float32)
    expected = np.zeros((2, 5, 3), np.float32)
    np.add.at(expected, np.s_[:, ids], values)
    assert_close(rm.index_add(np.zeros((2, 5, 3)), np.s_[:, ids], values), expected, 0)


@pytest.mark.gpu
def test_a_16_bit_scatter_adds_in_32(gpu):
    x = rm.Variable([1.0])
    assert_close(x.astype("bfloat16")[np.zeros(1024, int)].grad(1).get(x), [1024], 0)


@pytest.mark.gpu
def test_a_captured_step_follows_its_indices(gpu):
    x = rm.Variable(np.random.randn(4, 3))

    def function(rows, columns):
        return np.sum(rm.index_set(x, rows, 0) * x[rows, columns]).grad().get(x)

    step = rm.capture(function)
    for _ in range(5):
        indices = np.random.randint(-3, 3, (2, 3))
        assert_close(step(*indices), function(*indices))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "use",
    [
        lambda x, a: x[a],
        lambda x, a: x[None, a],
        lambda x, a: np.take(x, a),
        lambda x, a: np.repeat(x, a)[:3],
        lambda x, a: rm.index_add(x, a, 1),
        lambda x, a: rm.index_set(x, ..., a),
    ],
)
def test_a_captured_step_follows_a_host_array_that_changes(gpu, use):
    given, x = np.ones(3, int), np.arange(3.0)
    step = rm.capture(lambda x: use(x, given))
    for value in (1, 1, 1, 2, 2, 2):
        given[:] = value
        assert_close(step(x), use(rm.Node(x), given), 0)


@pytest.mark.gpu
def test_a_captured_step_follows_a_variable_that_is_an_index(gpu):
    ids = rm.Variable([0], auto_update=False)
    step = rm.capture(lambda x: x[ids])
    for value in (0, 0, 0, 2, 2, 1):
        ids.copy_from([value])
        assert_close(step(np.arange(3.0)), [value], 0)


@pytest.mark.parametrize(
    "ids, error", [([0, -1], ValueError), ([0.0, 1.0], TypeError), ([0], ValueError)]
)
def test_bincount_refuses_what_numpy_does(ids, error):
    with pytest.raises(error):
        np.bincount(np.array(ids), rm.Variable([1, 2]))


def test_bincount_takes_truth_values_and_nothing(device):
    assert_close(np.bincount([True, False, True], rm.Variable([1, 2, 4])), [2, 5])
    assert_close(np.bincount([], rm.Variable([]), 2), [0, 0])


def test_a_large_mask_picks_in_row_major_order(device):
    values = np.random.randn(2, 300, 250).astype(np.float32)
    x = rm.Variable(values) * 1
    for mask, wanted in ((x[0] > 0, values[0] > 0), (values[1].T.copy().T > 1, values[1] > 1)):
        assert_close(x[1, mask], values[1, wanted])
        assert_close(rm.index_add(x, np.s_[:, mask], 1), values + wanted)
    leaf = rm.Variable(values)
    assert_close(leaf[leaf * 1 > 0].sum().grad().get(leaf), values > 0)


def test_a_loop_that_fills_an_array_keeps_only_its_rows():
    rm.config.set(use_numba=False)  # Loading it would count, as would this untouched block.
    buffers.calm_allocator()
    x = rm.Variable(np.ones((200, 256)))
    tracemalloc.start()
    z = x * 1
    for i in range(1, len(x)):
        z = rm.index_set(z, i, z[i - 1] * 1)
    gradient = z.sum().grad().get(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * x.nbytes and gradient[0, 0] == len(x)
