"""On a branch cut the sign of a zero chooses the side, for the value and for the slope."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close


@pytest.mark.parametrize(
    "name", ["sqrt", "log", "arcsin", "arccos", "arcsinh", "arccosh", "arctan", "arctanh", "power"]
)
def test_the_slope_along_either_side(name, device):
    def function(x):
        z = np.stack([x + 0j, -(x + 0j), 1j * x, -(1j * x)])
        return z ** (0.3 + 1j) if name == "power" else getattr(np, name)(z)

    x = np.array([-2.3, -0.4, 0.3, 1.7])
    y, slope = rm.jvp(function, (x,), (np.ones(4),))
    assert_close(y, function(x), 1e-12)
    assert_close(slope, (function(x + 1e-6) - function(x - 1e-6)) / 2e-6, 1e-7)


def test_a_real_factor_or_divisor_signs_the_zeros_as_in_numpy(device):
    def angles(z, x):
        return np.angle(np.stack([z * x, x * z, z / x, z / (x + 0j), z / (x + 0j).conj(), x / z]))

    z, x = np.array([[complex(a, b)] for a in (-2, 2) for b in (-0.0, 0.0)]), np.array([-3.0, 3.0])
    assert_close(rm.vjp(angles, z, x)[0], angles(z, x), 1e-12)
