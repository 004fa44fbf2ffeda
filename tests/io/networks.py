"""A small model to save, and checks on what loading does to it."""

import numpy as np
import pytest

import renomlike as rm

X = np.linspace(-1, 1, 12).reshape(4, 3)


def network(hidden=5):
    return rm.Sequential([rm.Dense(hidden), rm.BatchNormalize(), rm.Relu(), rm.Dense(2)])


def trained(model, x=X):
    with model.train():
        rm.sum(model(x) ** 2).grad().update(rm.Sgd(0.01))
    return model


def snapshot(model):
    return {
        (path, name): np.array(rm.to_value(value)).tolist()
        for path, params, serialized in model.flatten_values()
        for name, value in (params | serialized).items()
    }


def assert_refused(path, words, model=None):
    """Neither a built model nor a lazy one is changed."""
    for each in (trained(network()), network()) if model is None else (model,):
        before = snapshot(each)
        with pytest.raises(ValueError, match=words):
            each.load(path)
        assert snapshot(each) == before
