"""The compiled casts give NumPy's bits."""

import numpy as np
import pytest

from renomlike.cpu import halves

pytest.importorskip("numba")
EVERY = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def check(x, dtype):
    with np.errstate(all="ignore"):
        y, expected = halves.cast(x, np.dtype(dtype)), x.astype(dtype)
    np.testing.assert_array_equal(y, expected, strict=True)
    assert np.array_equal(np.signbit(y), np.signbit(expected))


def test_every_half_is_widened():
    check(EVERY.reshape(64, -1).T, np.float32)


def test_narrowing_rounds_on_each_side_of_every_tie():
    sizes = np.r_[EVERY[:0x7C00].astype(np.float32), np.float32(65536)]
    ties = (sizes[1:] + sizes[:-1]) / 2
    near = np.r_[sizes, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    anything = np.random.randint(1 << 32, size=50_000, dtype=np.uint32).view(np.float32)
    check(np.r_[near, -near, anything, np.float32([np.inf, -np.inf])], np.float16)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("source, dtype", [(np.float32, np.float64), (np.float64, np.float32)])
def test_large_casts_between_the_wide_types(source, dtype, order):
    x = np.random.randn(513, 512).astype(source, order)
    y = halves.cast(x, np.dtype(dtype))
    np.testing.assert_array_equal(y, x.astype(dtype), strict=True)
    assert y.flags[order]
