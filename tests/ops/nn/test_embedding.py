"""Embedding layers and the gradients of repeated ids."""

import numpy as np
import pytest

import renomlike as rm

from ...helpers import assert_close


def table_gradient(ids, dy, rows):
    w = rm.Variable(np.zeros((rows, dy.shape[-1])))
    return rm.to_value(rm.sum(rm.lookup(ids, w) * dy).grad().get(w))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("columns", [8, 67])
def test_repeated_ids_add_up(deterministic, columns, device):
    rm.config.set(deterministic=deterministic)
    ids, dy = np.random.randint(5, size=(3, 111)), np.random.randn(3, 111, columns)
    actual = table_gradient(ids, dy, 6)
    assert_close(actual, np.einsum("nti,nto->io", np.eye(6)[ids], dy))
    if deterministic:
        assert np.array_equal(actual, table_gradient(ids, dy, 6))


@pytest.mark.parametrize("shape", [(), (0,), (3,), (3, 1), (2, 3, 2)])
def test_lookup_always_appends_an_axis(shape, device):
    layer, ids = rm.Lookup(8, 5), np.random.randint(5, size=shape)
    assert_close(layer(ids), layer.params.w.as_ndarray()[ids], 0)


def test_embedding_takes_float_ids_and_can_be_reinitialised(device):
    layer = rm.Embedding(8, (5,))
    layer.params = {}
    y = layer(rm.Node([[4], [0]]))
    assert_close(y, layer.params.w.as_ndarray()[[4, 0]], 0)
    assert layer.params.w.shape == (5, 8)
    assert layer.params.w.weight_decay is None


@pytest.mark.parametrize("bad", [3, -1])
def test_an_id_outside_the_table_raises_wherever_it_is_held(bad, device):
    ids = rm.Node([[0], [bad]]) * 1
    with pytest.raises(IndexError, match=f"index {bad}"):
        rm.Embedding(8, 3)(ids).as_ndarray()
    with pytest.raises(IndexError, match=f"index {bad}"):
        rm.select_item(np.ones((2, 1, 3)), ids).as_ndarray()


def test_sizes_must_be_whole_numbers():
    with pytest.raises(ValueError, match="Lookup: input_size.*None"):
        rm.Lookup(4, None)
