"""Booleans and integers in a captured step behave as NumPy's do, though they are on the device."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def replays_as_numpy(function):
    step, rng = rm.capture(function), np.random.default_rng(0)
    for _ in range(3):
        x, ids = rng.normal(size=(4, 3)).astype(np.float32), rng.integers(0, 3, (4, 3))
        found, expected = (np.asarray(rm.to_value(f(x, ids)), float) for f in (step, function))
        assert_close(found, expected)
    assert step._captured.misses == 0


ROW_MASKS = {
    "slice": lambda x, ids: (x > 0)[:, 0],
    "moves": lambda x, ids: (x > 0).T.reshape(-1)[4:8],
    "gather": lambda x, ids: (x > 0)[np.arange(4), ids[:, 0]],
    "product": lambda x, ids: (x[:, 0] > 0) * (ids[:, 0] > 0),
    "sum": lambda x, ids: (x[:, 0] > 0) + (x[:, 1] > 0),
    "matrix product": lambda x, ids: (x > 0) @ (x[0] > -1),
    "dot": lambda x, ids: np.dot(x > 0, x[0] > -1),
    "max": lambda x, ids: (x > 1).max(1),
    "join": lambda x, ids: np.concatenate([x[0] > 0, np.ones(1, bool)]),
    "pad": lambda x, ids: np.pad(x[0] > 0, (1, 0)).copy(),
    "triangle": lambda x, ids: np.tril(x > 0)[:, 1],
    "diff": lambda x, ids: np.diff(x > 0)[:, 0],
    "vmap": lambda x, ids: rm.vmap(lambda row: (row[0] > 0) + (row[1] > 0))(x),
    "where": lambda x, ids: np.where(ids[:, 0] > 0, x[:, 0] > 0, False),
}


@pytest.mark.parametrize("rows", ROW_MASKS.values(), ids=ROW_MASKS)
def test_what_is_made_of_comparisons_is_still_a_mask(rows):
    replays_as_numpy(lambda x, ids: rm.index_set(x, rows(x, ids), 7) + rows(x, ids)[:, None])


def test_comparisons_that_become_numbers_add_up():
    def count(x, ids):
        masks = x > 0, x > -1
        return sum(masks) + (masks[0].astype("f") + masks[1]) + np.stack(masks).sum(0)

    replays_as_numpy(count)


def test_a_comparison_as_the_seed_of_a_gradient_adds_up():
    def twice(x, ids):
        x = rm.Variable(x)
        return rm.constant((x + x).grad(x > 0, create_graph=True).get(x))

    replays_as_numpy(twice)


def test_picking_by_part_of_a_comparison_is_refused():
    with pytest.raises(ValueError, match="reads a value on the host"):
        rm.capture(lambda x: x[(x > 0)[:, 0]])(np.ones((4, 3)))


def test_a_comparison_that_is_returned_is_still_a_mask():
    positive, clear = rm.capture(lambda x: x > 0), rm.capture(lambda x, m: rm.index_set(x, m, 0))
    for x in np.random.randn(3, 5):
        assert_close(rm.constant(x)[positive(x)], x[x > 0])
        assert_close(clear(x, positive(x)), np.minimum(x, 0))


LARGE = 2**24 + 1  # The first integer that float32 rounds.
WITH_INTEGERS = {
    "where of arrays": lambda x, ids: np.where(x > 0, ids + LARGE, -1),
    "where of numbers": lambda x, ids: np.where(x > 0, LARGE, 0),
    "product": lambda x, ids: (ids + LARGE) * (x > 0) + (x < 0) * LARGE,
    "difference": lambda x, ids: (x > 0) - (ids + LARGE),
}


@pytest.mark.parametrize("function", WITH_INTEGERS.values(), ids=WITH_INTEGERS)
def test_a_comparison_rounds_no_integer(function):
    step, ids = rm.capture(function), np.arange(12).reshape(4, 3)
    for x in np.random.randn(3, 4, 3):
        np.testing.assert_array_equal(step(x, ids).new_array(), function(x, ids), strict=True)


def test_a_16_bit_comparison_keeps_count():
    step = rm.capture(lambda x: np.cumsum(x.astype("bfloat16") > 0))
    for _ in range(3):
        assert_close(step(np.ones(1000)), np.arange(1, 1001))


def test_a_complex_argument_is_a_node():
    step = rm.capture(lambda z: np.fft.ifft2(z * z.conj().T))
    for real, imag in np.random.randn(4, 2, 6, 6):
        z = real + 1j * imag
        assert_close(step(z), np.fft.ifft2(z * z.conj().T))
