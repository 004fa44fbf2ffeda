"""Sparse products and segment reductions, beyond their rows in the table."""

import numpy as np
import pytest
from scipy import sparse

import renomlike as rm

from ..helpers import assert_close


@pytest.mark.parametrize("width", [0, 1, 3, 8, 37, 132])
def test_products_of_any_width(width, device):
    dense = np.random.randn(6, 70) * (np.random.rand(6, 70) < [[0], [0.1], [1], [0.5], [0], [0.2]])
    x, dy = np.random.randn(70, width).astype(np.float32), np.random.randn(6, width)
    y, pullback = rm.vjp(lambda x: rm.sparse_matmul(sparse.csr_array(dense), x), x)
    assert_close(y, dense @ x)
    assert_close(pullback(dy)[0], dense.T @ dy)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dia"])
def test_formats_and_number_types(kind, device):
    for dense in (np.array([[0, 2], [3, 1]]), np.eye(2, dtype=bool), np.array([[1j, 0], [2, 0]])):
        matrix, x = sparse.csr_matrix(dense).asformat(kind), np.array([1 + 2j, -3])
        assert_close(rm.sparse_matmul(matrix, rm.Node(x)), dense @ x)
        assert_close(rm.sparse_matmul(rm.Node(x.real), matrix), x.real @ dense)


def test_a_change_to_the_matrix_counts_from_the_next_call(device):
    matrix, x = sparse.csr_array([[1.0, 0], [0, 2]]), rm.Variable([1.0, 1.0])
    before = rm.sparse_matmul(matrix, x)
    matrix.data *= 10
    assert_close(rm.sparse_matmul(matrix, x), [10, 20])
    matrix.indices[0] = 1
    assert_close(np.sum(rm.sparse_matmul(matrix, x)).grad().get(x), [0, 30])
    assert_close(np.sum(before).grad().get(x), [1, 2])


def test_segments_that_are_empty_masked_or_tied(device):
    x, ids = rm.Variable([2, 2, -np.inf, -1]), [0, 0, 2, 3]
    largest = rm.segment_max(x, ids)
    assert_close(largest, [2, -np.inf, -np.inf, -1])
    assert_close(largest[0].grad().get(x), [0.5, 0.5, 0, 0])
    shares = rm.segment_softmax(x, ids)
    assert_close(shares, [0.5, 0.5, 0, 1])
    assert_close(shares[0].grad().get(x), [0.25, -0.25, 0, 0])
    assert np.isnan(rm.segment_max(np.array([1, np.nan, 3]), [0, 0, 0])).all()
    assert_close(rm.segment_mean(np.zeros((0, 2)), np.zeros(0, int), 3), np.zeros((3, 2)))


def test_each_example_may_have_its_own_segments():
    x, ids = np.array([[1.0, 2, 4], [8, 16, 32]]), np.array([[0, 1, 0], [1, 1, 0]])
    assert_close(rm.vmap(lambda x, ids: rm.segment_sum(x, ids, 2))(x, ids), [[5, 2], [32, 24]])
    assert_close(rm.vmap(lambda x: rm.segment_max(x, ids[0]))(x), [[4, 2], [32, 16]])


@pytest.mark.gpu
def test_a_captured_step_follows_the_matrix(gpu):
    matrix = sparse.csr_array([[1.0, 0], [0, 2]])
    step = rm.capture(lambda x: rm.sparse_matmul(matrix, x))
    for _ in range(4):
        step(np.ones(2))
    matrix.data *= 10
    assert_close(step(np.ones(2)), [10, 20])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint64, np.int16])
def test_the_number_of_segments_comes_from_ids_of_any_type(dtype):
    assert_close(rm.segment_sum(np.ones(3), np.array([2, 0, 2], dtype)), [1, 0, 2])
    assert rm.segment_sum(np.ones(0), np.zeros(0, dtype)).shape == (0,)
