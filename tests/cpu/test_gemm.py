"""Products that the crew shares are NumPy's, in any layout and with any number of threads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from renomlike.cpu import gemm

pytest.importorskip("numba")
limits = pytest.importorskip("threadpoolctl").threadpool_limits


def whole_numbers(shape, dtype, rng):
    """Their sums are exact. The axes lie in any order, and some have gaps, run back or repeat."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    sizes = [shape[axis] * abs(steps[axis]) for axis in order]
    values = rng.integers(-4, 5, sizes) * (1 + 2j if dtype in "FD" else 1)
    x = values.astype(dtype).transpose(np.argsort(order))
    x = x[tuple(slice(None, None, step) for step in steps)]
    return np.broadcast_to(x[:1], shape) if rng.random() < 0.1 else x


@given(
    mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=5),
    st.permutations([1, 3, 17, 64, 130, 400]),
    st.sampled_from("fdFD"),
    st.sampled_from([2, 3, 4, 6, 16]),
    st.integers(0, 999),
)
def test_blocks_cover_the_product_and_nothing_else(stacks, sizes, dtype, count, seed):
    (left, right), (m, k, n), rng = stacks.input_shapes, sizes[:3], np.random.default_rng(seed)
    a, b = whole_numbers((*left, m, k), dtype, rng), whole_numbers((*right, k, n), dtype, rng)
    expected = a.copy() @ b.copy()
    frame = np.full((*expected.shape[:-2], m + 2, n + 2), 99, dtype)
    with limits(count):
        assert np.array_equal(gemm.product(a, b), expected)
        gemm.product(a, b, frame[..., 1:-1, 1:-1])
    margins = [(0, 0)] * (frame.ndim - 2) + [(1, 1)] * 2
    assert np.array_equal(frame, np.pad(expected, margins, constant_values=99))


@pytest.mark.parametrize(
    ("sizes", "cuts"),
    [
        ((1, 600, 600), (1, 4, 3)),
        ((1, 1, 900), (1, 1, 12)),
        ((3, 900, 40), (3, 4, 1)),
        ((49, 64, 64), (12, 1, 1)),
    ],
)
def test_twelve_threads_get_whole_matrices_or_square_blocks(sizes, cuts):
    assert gemm._cuts(*sizes, 12) == cuts


def test_a_matrix_times_its_transpose_is_exactly_symmetric():
    x = np.random.default_rng(0).standard_normal((301, 203), np.float32)
    with limits(3):
        y = gemm.product(x, x.T)
    assert np.array_equal(y, y.T)
