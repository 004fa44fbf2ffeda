"""argmax, top_k and sample."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import runtime
from renomlike.ops.nn.sampling import Sampler

from ...helpers import assert_close

SHARES = np.array([0.1, 0.4, 0.0, 0.05, 0.25, 0.2])


@pytest.mark.parametrize("axis", [None, 0, -1, 1])
@pytest.mark.parametrize("keepdims", [False, True])
def test_argmax_is_numpys(device, axis, keepdims):
    x = np.random.randint(0, 9, (3, 40, 5))
    ids = rm.argmax(rm.Variable(x), axis, keepdims)
    assert isinstance(ids, rm.GPUValue) == (device == "gpu")
    assert np.array_equal(ids, np.argmax(x, axis, keepdims=keepdims))


@pytest.mark.parametrize("axis", [0, -1])
def test_top_k_gives_the_largest_and_their_gradient(device, axis):
    x = rm.Variable(np.random.randn(6, 7))
    values, ids = rm.top_k(x, 3, axis)
    order = np.argsort(-x.as_ndarray(), axis)
    assert np.array_equal(ids, order.take(range(3), axis))
    assert_close(values, np.take_along_axis(x.as_ndarray(), np.asarray(ids), axis))
    assert_close(rm.sum(values).grad().get(x), 1.0 * (np.argsort(order, axis) < 3))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 0}, SHARES == 0.4),
        ({"top_k": 2}, SHARES * (SHARES >= 0.25)),
        ({"top_p": 0.7}, SHARES * (SHARES >= 0.2)),
        ({"top_k": 3, "top_p": 0.7}, SHARES * (SHARES >= 0.25)),
        ({"min_p": 0.2}, SHARES * (SHARES >= 0.1)),
    ],
)
def test_classes_are_drawn_in_proportion(device, options, weights):
    with np.errstate(divide="ignore"):
        logits = np.broadcast_to(np.log(SHARES) + 1.5, (4, 2500, 6))
    ids = np.asarray(rm.sample(logits, **options))
    found = np.bincount(ids.ravel(), minlength=6) / ids.size
    assert ids.shape == (4, 2500) and np.array_equal(found > 0, weights > 0)
    assert abs(found - weights / weights.sum()).max() < 0.02


def test_a_captured_step_draws_anew_from_a_large_vocabulary(device):
    logits = np.random.randn(2, 5001)
    step = rm.capture(lambda x: (rm.sample(x, top_k=4), rm.argmax(x, -1), rm.top_k(x, 4)[1]))
    drawn, best, allowed = map(np.array, zip(*(step(logits) for _ in range(40)), strict=True))
    assert (best == logits.argmax(1)).all() and (allowed == np.argsort(-logits)[:, :4]).all()
    assert [set(row) for row in drawn.T] == [set(row) for row in allowed[0]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cuts", [{"top_k": 50}, {"top_k": 7000}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.8}]
)
def test_the_gpu_cuts_where_the_cpu_does(gpu, cuts):
    logits = np.random.randn(3, 9000).astype(np.float32) * np.float32([[0.1], [3], [1]])
    logits[2, 5::1024] += 5  # The best ones all fall to one thread.
    sampler, draws = Sampler(**cuts), np.float32([0.3, 0.6, 0.9])
    found = sampler.pick(runtime.upload(logits), runtime.upload(draws))
    assert found.tolist() == sampler.pick(logits, draws).tolist()


@pytest.mark.parametrize("options", [{"temperature": -1}, {"top_k": 1.5}, {"top_p": 2}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        rm.sample(np.ones(3), **options)


def test_nan_is_not_drawn_from():
    with pytest.raises(ValueError, match="NaN"):
        rm.sample([0, np.nan])
