"""Large comparisons on the GPU: host arrays that are not uploaded again, and never go stale."""

import operator
import pickle

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import runtime

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.fixture
def values():
    values = np.random.randn(256, 256).astype(np.float32)
    values[0, :4] = 0.1, np.nan, np.inf, -0.0
    return values


def test_masks_are_numpys_and_are_not_uploaded(values, monkeypatch):
    x = rm.Variable(values).to_gpu()
    monkeypatch.setattr(runtime, "upload", None)
    for test in lambda x: x > 0, lambda x: x == 0.1, lambda x: ~((x > -1) & (x < 1)), np.isnan:
        mask = test(x)
        assert mask.dtype == bool and not isinstance(mask, rm.Node)
        np.testing.assert_array_equal(mask, test(values))
        y = np.where(mask, 2 * x, 0.5 * x)
        assert_close(y.sum().grad().get(x), np.where(test(values), 2, 0.5))
        assert (mask * (x > 9)).sum() == (test(values) & (values > 9)).sum()


def test_wider_numbers_compare_as_in_numpy(values):
    wide = np.float64(0.1)
    np.testing.assert_array_equal(rm.Node(values) * 1 == wide, values == wide)


@pytest.mark.parametrize(
    "write",
    [
        lambda mask: operator.setitem(mask, 1, True),
        lambda mask: operator.setitem(mask.T[2], slice(9), True),
        lambda mask: operator.setitem(mask.flat, slice(9), False),
        lambda mask: operator.ior(mask, np.eye(256, dtype=bool)),
        lambda mask: np.logical_not(mask, out=mask),
        lambda mask: np.fill_diagonal(mask, False),
        lambda mask: mask.fill(True),
        lambda mask: mask.sort(),
    ],
)
def test_ops_follow_a_mask_that_was_written_to(values, write):
    x, expected = rm.Node(values) * 1, values > 0
    mask = x > 0
    earlier = np.where(mask, x, 0)
    write(mask), write(expected)
    assert_close(np.where(mask, np.tanh(x) * 0 + 1, 2)[1:], np.where(expected, 1, 2)[1:])
    assert_close(earlier, np.where(values > 0, values, 0))


def test_what_is_made_from_a_mask_is_plain(values):
    mask = rm.Node(values) * 1 > 0
    for made in mask * 2, np.roll(mask, 1), pickle.loads(pickle.dumps(mask)):
        assert type(made) is np.ndarray and made.flags.writeable
    assert mask.copy().flags.writeable
