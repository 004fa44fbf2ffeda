"""Slips that new users make get an error that names the call and the way out."""

import numpy as np
import pytest

import renomlike as rm


def ones():
    return rm.Variable(np.ones((2, 2)))


MISTAKES = [
    (lambda: rm.sum(None), TypeError, "Sum: .*None.*forward"),
    (lambda: rm.relu(None), TypeError, "relu: .*None"),
    (lambda: ones() + None, TypeError, "Add: .*None"),
    (lambda: rm.concat(ones(), None), TypeError, "Concatenate: .*None"),
    (lambda: rm.exp(arg=ones()), TypeError, "exp: .*by position"),
    (lambda: rm.sum(ones()).grad().update(rm.Sgd), TypeError, r"update: .*rm.Sgd\("),
    (lambda: rm.sum(ones()).grad().update(0.1), TypeError, "update: opt is 0.1"),
    (lambda: rm.Dense(2, initializer=rm.HeNormal)(ones()), TypeError, "Dense: .*instance"),
    (lambda: rm.Conv2d(1, 1, input_size=(1, 1, 1), initializer="he"), TypeError, "Conv2d: .*'he'"),
    (lambda: rm.Sequential(rm.Dense(2), rm.Relu()), TypeError, "Sequential: .*one list"),
    (lambda: rm.Gaussian(std=-1), ValueError, "Gaussian: std.*-1"),
    (lambda: rm.Uniform(1, -1), ValueError, "Uniform: min is 1"),
]


@pytest.mark.parametrize("call, error, pattern", MISTAKES, ids=[row[2] for row in MISTAKES])
def test_the_error_says_what_to_do(call, error, pattern, device):
    with pytest.raises(error, match=pattern):
        call()
