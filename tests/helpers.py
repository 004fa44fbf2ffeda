"""Checks that many tests share."""

import numpy as np

import renomlike as rm


def assert_close(actual, expected, tol=1e-5):
    """Equal shapes, and values within ``tol`` of the largest expected one (or of 1). NaN fails."""
    actual, expected = np.asarray(rm.to_value(actual)), np.asarray(rm.to_value(expected))
    assert actual.shape == expected.shape
    scale = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * scale, equal_nan=False)
