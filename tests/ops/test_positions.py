"""argmax, argsort and their kin on the GPU, against NumPy."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import runtime
from renomlike.ops.math import positions

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

KNOTS = np.linspace(-1, 1, 7)
CALLS = {
    "argmax": lambda x: x.argmax(),
    "argmin": lambda x: np.argmin(x, 0, keepdims=True),
    "argsort": lambda x: np.argsort(x, 0, kind="stable"),
    "flat argsort": lambda x: x.argsort(None, stable=True),
    "argpartition": lambda x: np.argpartition(x + np.arange(5) / 9, 0)[:, 0],
    "searchsorted": lambda x: np.searchsorted(KNOTS, x, "right"),
    "digitize": lambda x: np.digitize(x, KNOTS),
    "digitize backwards": lambda x: np.digitize(x, [2, 0, 0, -1], right=True),
}


def values():
    return np.random.randint(-3, 3, (12, 5)).astype(np.float32)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_only_the_positions_cross_to_the_host(call, monkeypatch):
    monkeypatch.setattr(positions, "LEAST", 0)
    crossed, download, x = [], runtime.download, values()
    monkeypatch.setattr(runtime, "download", lambda a: crossed.append(a.dtype) or download(a))
    found = call(rm.Node(x) * 1)
    assert crossed == [np.int64] and type(found) is type(call(x))
    np.testing.assert_array_equal(found, call(x), strict=True)


@pytest.mark.parametrize("call", [*CALLS.values(), lambda x: np.interp(x / 2, KNOTS, KNOTS**2)])
def test_in_a_captured_step(call):
    step = rm.capture(call)
    for _ in range(3):
        x = values()
        assert_close(np.asarray(rm.to_value(step(x))), call(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.nanargmax(np.where(x == 2, np.nan, x), 0, keepdims=True),
        lambda x: np.nanargmin(np.where(x == -3, np.nan, x)),
        lambda x: np.lexsort(x.T),
        lambda x: np.lexsort((x[:, 0].astype(int), np.arange(12) % 2, x[:, 1] > 0)),
        lambda x: np.lexsort((np.ones((12, 5)), x, -abs(x)), 0),
        lambda x: np.digitize(x, np.sort(x[0])),
        lambda x: np.digitize(KNOTS, np.sort(x[0])[::-1], right=True),
    ],
)
def test_positions_that_only_a_captured_step_finds_on_the_device(call):
    step = rm.capture(call)
    for _ in range(3):
        found = step(x := values())
        np.testing.assert_array_equal(found.new_array(), call(x), strict=True)


@pytest.mark.parametrize(
    "call", [lambda x: np.nanargmax(x * np.nan), lambda x: np.digitize(x, x * x)]
)
def test_a_captured_step_reports_values_that_have_no_position(call):
    with pytest.raises(IndexError):
        rm.capture(call)(np.float32([-1, 0, 1])).new_array()


def test_a_large_comparison_combines_with_device_flags():
    x, labels = np.random.randn(1 << 16), np.arange(1 << 16) % 3
    both = (rm.GPUValue(labels, dtype=np.int64) == 1) & (rm.Node(x) * 1 > 0)
    np.testing.assert_array_equal(both.new_array(), (labels == 1) & (x > 0), strict=True)
