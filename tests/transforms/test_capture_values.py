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


INTEGERS = {
    "labels": lambda x, ids: rm.softmax_cross_entropy(x, ids[:, :1].squeeze(1)),
    "positions": lambda x, ids: ((ids != 0).cumsum(-1) - 1).clip(0).swapaxes(0, 1),
    "first end": lambda x, ids: x[np.arange(4), (ids == 2).argmax(-1)],
    "least": lambda x, ids: np.argmin(ids, axis=0) + np.count_nonzero(ids, axis=0),
    "ranks": lambda x, ids: np.argsort(np.argsort(-x)),
    "by expert": lambda x, ids: x.ravel()[(np.ravel(ids) + 2**40).argsort(kind="stable")],
    "shifted": lambda x, ids: np.pad(ids, ((0, 0), (1, 0)), constant_values=2)[:, :-1],
    "pairs": lambda x, ids: np.triu(ids[:, None] == ids[:, :, None], 1) * np.tril(ids)[:, None],
    "beams": lambda x, ids: np.column_stack(divmod(x.argmax(0) + ids[0], 2)).repeat(2, axis=0),
    "angles": lambda x, ids: np.outer(ids[0], np.linspace(0, 1, 3)),
    "buckets": lambda x, ids: np.searchsorted(np.array([0, 2]), ids),
    "lists": lambda x, ids: ids[:, [2, 0]] * [1, 10],
    "statistics": lambda x, ids: np.prod(ids + 1, axis=1) + ids.std(),
}


@pytest.mark.parametrize("function", INTEGERS.values(), ids=INTEGERS)
def test_integers_stay_on_the_device(function):
    replays_as_numpy(function)


def test_outside_a_step_numpy_still_gives_host_arrays():
    ids = np.array([[2, 0, 1]])
    for function in np.argmax, np.argsort, np.cumsum, np.squeeze, np.prod, np.std:
        found = function(rm.GPUValue(ids, dtype=np.int64), axis=0)
        assert type(found) is np.ndarray and (found == function(ids, axis=0)).all()


def test_a_host_table_that_is_indexed_by_ids_is_given_the_way_out():
    with pytest.raises(ValueError, match=r"rm.constant\(table\)\[ids\]"):
        rm.capture(lambda ids: np.eye(3)[ids])(np.arange(3))
