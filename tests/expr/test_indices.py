"""Simplified index arithmetic against what NumPy's views do."""

import functools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from renomlike.base.layout import dense_strides, row_major
from renomlike.expr import graph, indices

from ..cuda.programs import other_shape, random_slice


def value_of(index, flat):
    """The index for each value of its one variable."""
    total = np.full(flat.shape, index.offset)
    for atom, factor in index.terms.items():
        if isinstance(atom, indices.Var):
            total += factor * flat
        else:
            base = value_of(atom.base, flat)
            assert base.min() >= 0  # C's division would round the other way.
            total += factor * (base // atom.unit % atom.count)
    assert index.low <= total.min() and total.max() <= index.high
    return total


def random_move(rng, x):
    """A move, and what NumPy makes of x by it."""
    index = tuple(random_slice(rng, n) for n in x.shape) + (None,)
    axes, shape = tuple(rng.permutation(x.ndim).tolist()), other_shape(rng, x.size)
    shifts = tuple(rng.integers(-9, 9, x.ndim).tolist())
    return [
        (graph.sliced(x.shape, index), x[index]),
        (graph.transposed(x.shape, axes), x.transpose(axes)),
        (graph.reshaped(x.shape, shape), x.reshape(shape)),
        (graph.rolled(x.shape, shifts), np.roll(x, shifts, row_major(x.ndim))),
        (graph.repeated(x.shape, (2, *x.shape)), np.broadcast_to(x, (2, *x.shape))),
    ][rng.integers(5)]


def each_position(shape):
    flat = np.arange(np.prod(shape, dtype=int))
    return indices.unravel(indices.variable("i", flat.size), shape, row_major(len(shape))), flat


@settings(max_examples=150)
@given(st.lists(st.sampled_from([1, 2, 3, 4, 6, 12]), min_size=1, max_size=3), st.integers(0))
def test_a_chain_of_moves_reads_the_elements_that_numpy_does(shape, seed):
    rng, moves = np.random.default_rng(seed), []
    x = np.arange(np.prod(shape)).reshape(shape)
    for _ in range(5):
        move, x = random_move(rng, x)
        moves.append(move)
    position, flat = each_position(x.shape)
    for move in reversed(moves):
        position = move.locate(position)
    address = indices.ravel(position, dense_strides(tuple(shape), row_major(len(shape))))
    np.testing.assert_array_equal(value_of(address, flat), x.ravel())


@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(0))
def test_two_views_are_one(shape, seed):
    rng, moves = np.random.default_rng(seed), []
    x = np.arange(np.prod(shape)).reshape(shape)
    while len(moves) < 4:
        move, moved = random_move(rng, x)
        if type(move) is graph.Affine:
            x, moves = moved, [*moves, move]
    position, flat = each_position(x.shape)
    position = functools.reduce(graph.chained, moves).locate(position)
    address = indices.ravel(position, dense_strides(tuple(shape), row_major(len(shape))))
    np.testing.assert_array_equal(value_of(address, flat), x.ravel())


def test_reshaping_there_and_back_leaves_no_division():
    position, _ = each_position((6, 35))
    for move in graph.reshaped((3, 2, 7, 5), (6, 35)), graph.reshaped((210,), (3, 2, 7, 5)):
        position = move.locate(position)
    assert position == (indices.variable("i", 210),)
