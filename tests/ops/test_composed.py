"""NumPy's functions that work out positions: their values, and what they leave to the device."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import runtime
from renomlike.ops.math.pinned import LEAST

from ..helpers import assert_close

N = LEAST + 5
KNOTS = np.linspace(-1, 1, 9)
COUNTS = np.arange(N // 16) % 37
IDS = np.arange(12).reshape(3, 4) * 5 % 3
BYTES = np.array([200, 90, 130, 7], np.uint8)


def holed(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 7 % 4 == 0, np.nan, x)


def segment_maxima(x):
    if isinstance(x, rm.Node):
        return rm.segment_max(x, [1, 0, 1], 2)
    return np.stack([x[1], np.maximum(x[0], x[2])])


SMALL = {
    "insert a number": lambda x: np.insert(x, -1, 7, 1),
    "insert at the ends": lambda x: np.insert(np.insert(x, 0, x[0]), 16, x[1]),
    "insert a column": lambda x: np.insert(x, 1, x[:, 0], 1),
    "insert columns": lambda x: np.insert(x, 1, x[:2, :3], 1) + np.insert(x, [1], x[:, :2], 1),
    "insert in turn": lambda x: np.insert(x, [3, -4, 3], x[0, :3], -1),
    "insert at a slice": lambda x: np.insert(x, slice(0, 3, 2), x[0], 0),
    "insert nothing": lambda x: np.insert(x, [], 1.0, 0),
    "delete": lambda x: np.delete(np.delete(x, [-1, 0, 0], 1), slice(None, None, -4)),
    "delete by a mask": lambda x: np.delete(np.delete(x, [], 0), [True, False, False], 0),
    "compress": lambda x: np.compress([0, 2], x, 0) + np.compress([1, 0, 0, 0], x, 0),
    "take from a number": lambda x: np.take(x[0, 0], [0, 0], 0) + np.repeat(x[0, 1], 2, -1),
    "extract": lambda x: np.extract(IDS, x),
    "resize": lambda x: np.concatenate([np.resize(x, s) for s in (0, (), 5, 24, (9, 3))], None),
    "repeat": lambda x: np.repeat(np.repeat(x, [2, 0, 1], 0), [2], 1),
    "choose": lambda x: np.choose(IDS, [x, 2, x[0]]) + np.choose(IDS, x),
    "choose numbers": lambda x: np.choose(IDS > 0, x[0]) + np.choose(1, x[0]),
    "choose by modes": lambda x: sum(np.choose(IDS * 3 - 2, x, mode=m) for m in ("wrap", "clip")),
    "bincount": lambda x: np.bincount(IDS.ravel() * 2, x.ravel(), 3),
    "add.reduceat": lambda x: np.add.reduceat(x, [1, 3], 1) + np.add.reduceat(x, [2, 0], 1),
    "maximum.reduceat": lambda x: np.maximum.reduceat(x.ravel(), [0, 5, 5, 9, 2]),
    "logaddexp.reduce": lambda x: np.logaddexp.reduce(x * 30, 1, keepdims=True),
    "nanmin": lambda x: np.nanmin(holed(x), 0),
    "nanmedian": lambda x: np.nanmedian(holed(x), 1) + np.nanmedian(holed(x)),
    "nanquantile": lambda x: np.nanquantile(holed(x), [[0, 0.3], [0.5, 1]], 0, keepdims=True),
    "quantile": lambda x: np.quantile(x, [0, 0.4, 1], 1) + np.quantile(x, 0.4, method="hazen"),
    "triangles": lambda x: np.tril(x, -1) + np.triu(x[0], 2)[1:] + np.triu(x, -(2**40)),
    "interp": lambda x: np.interp(x, KNOTS, x[:, :3].ravel()) + np.interp(0.3, [0, 1], x[0, :2]),
    "interp at a double knot": lambda x: np.interp([0, 1, 2], [0, 0, 2, 2], x[0]),
    "segment_max": segment_maxima,
    "paths by masks": lambda x: np.einsum("ij,kj,ik->", x > -1, IDS > 0, x[:, :3]),
    "paths by two masks": lambda x: np.einsum("ij,kj,ik->", x > -1, x < 1, x[:, :3]),
}
# These read values on the host.
READING = {
    "overlapping pieces": lambda x: np.piecewise(x, [x < 0.5, x < 0, x > 9], [np.sin, 2, 3]),
    "one piece": lambda x: np.piecewise(x[0], x[0] > 0, [np.log, np.cumsum]),
    "piece of a number": lambda x: np.piecewise(x[0, 0], [False, True], [1, np.exp]),
    "lower nanquantile": lambda x: np.nanquantile(holed(x), [0.3, 0.8], 1, method="lower"),
}
LARGE = {
    "insert": lambda x: np.insert(x, 2, 1.0),
    "delete": lambda x: np.delete(x, -1) + np.delete(x, [2]),
    "resize": lambda x: np.resize(x, 2 * N + 1),
    "repeat": lambda x: np.repeat(x[: len(COUNTS)], COUNTS),
    "short runs": lambda x: np.add.reduceat(x, np.arange(1, N, 70)),
    "long runs": lambda x: np.add.reduceat(x, [0, 5000]),
    "interp": lambda x: np.interp(x, KNOTS, x[:9]),
    "nanmedian": lambda x: np.nanmedian(x.reshape(3, -1), 0),
    "tril": lambda x: np.tril(x.reshape(-1, 3), -20000),
}
LARGE_MASKS = {
    "delete": lambda x: np.delete(x, slice(3, None, 3)),
    "compress": lambda x: np.compress(x > 0, x),
    "piecewise": lambda x: np.piecewise(x, [x < 0.5, x < 0], [np.sin, 2, np.log]),
    "argsort": lambda x: x[np.argsort(x)],
}


def check(call, values, create_graph=False):
    """The result against NumPy's, and the gradient against its differences in one direction."""
    x, expected = rm.Variable(values), call(values)
    dy, step = np.random.randn(*expected.shape), 1e-7 * np.sin(values * 5)
    y = call(x)
    assert_close(y, expected, 1e-12)
    dx = np.asarray(rm.to_value(np.sum(y * dy).grad(create_graph=create_graph).get(x)))
    change = np.sum(dy * (call(values + step) - call(values - step))) / 2
    assert_close(np.sum(dx * step) * 1e7, change * 1e7, 1e-5)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", SMALL | READING)
def test_values_and_gradients(name, create_graph, device, float64):
    check((SMALL | READING)[name], np.random.randn(3, 4), create_graph)


@pytest.mark.parametrize("call", [*LARGE.values(), *LARGE_MASKS.values()])
def test_long_axes(call, device, float64):
    check(call, np.random.permutation(np.linspace(-1.1, 1.2, N)))


@pytest.mark.parametrize("name", SMALL)
def test_under_vmap(name, device, float64):
    batch = np.random.randn(2, 3, 4)
    assert_close(rm.vmap(SMALL[name])(batch), np.stack([SMALL[name](x) for x in batch]), 1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("calls, shape", [(SMALL, (3, 4)), (LARGE, (N,))], ids=["small", "large"])
def test_in_a_captured_step(calls, shape, gpu, float64):
    for call in calls.values():
        step = rm.capture(call)
        for x in np.random.randn(3, *shape):
            assert_close(step(x), call(x), 1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_nothing_of_the_size_of_the_data_crosses_the_bus(name, gpu, monkeypatch):
    x, sizes = rm.Variable(np.random.randn(N)).to_gpu(), [0]
    for way in "upload", "download":
        move = getattr(runtime, way)
        monkeypatch.setattr(runtime, way, lambda a, move=move: sizes.append(a.size) or move(a))
    np.sum(LARGE[name](x)).grad().get(x).get_gpu()
    assert max(sizes) < N // 8


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["raise", "wrap", "clip"])
def test_choosing_by_device_ids(mode, gpu):
    x, ids = np.random.randn(3, 4), IDS if mode == "raise" else IDS * 3 - 2
    found = np.choose(rm.GPUValue(ids, dtype=np.int64), rm.Node(x), mode=mode)
    assert_close(found, np.choose(ids, x, mode=mode))


@pytest.mark.parametrize("call", [np.tril, np.triu, np.logaddexp.reduce])
def test_16_bits_stay_so(call, device):
    x = np.random.randn(3, 4).astype(np.float16)
    assert_close(found := call(rm.Node(x).astype(np.float16)), call(x), 4e-3)
    assert found.dtype == np.float16


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.einsum("i,i,j->j", BYTES, BYTES, x),
        lambda x: np.interp(x, [-1, 0, 1, 2], BYTES),
        lambda x: np.interp(x, [-1, 0, 1, 2], BYTES > 100),
        lambda x: np.interp(1.7e9 + np.arange(9), 1.7e9 + np.array([0.5, 2, 3, 7]), x),
        lambda x: np.interp(1_700_000_000 + np.arange(9), 1_700_000_000 + 2 * np.arange(4), x),
        lambda x: np.gradient(BYTES, x),
        lambda x: np.gradient(x, BYTES),
        lambda x: np.polysub(x, BYTES),
        lambda x: np.polyfit(x, BYTES, 1, w=BYTES),
    ],
)
def test_plain_arguments_keep_their_values_among_themselves(call, device):
    x = np.array([-0.7, 0.2, 0.6, 1.5])
    assert_close(found := call(rm.Variable(x)), call(x))
    assert found.dtype == np.float32


def test_interpolating_at_knots_beside_a_gap(device):
    heights, knots, at = np.array([1, np.nan, 3, -np.inf, 5]), np.arange(5), [0, 0.5, 2, 4]
    found = np.interp(at, knots, rm.Variable(heights))
    np.testing.assert_array_equal(found.as_ndarray(), np.interp(at, knots, heights))


def test_counting_numbers_promotes_nothing(device):
    assert np.nanquantile(rm.Node([1, np.nan, 2]), 0.3).dtype == np.float32


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("function", [np.nanmax, np.nanmedian])
def test_rows_of_nan_and_infinity(function, device):
    x = np.array([[np.nan] * 3, [np.nan, -np.inf, np.nan], [1, np.inf, 2]])
    np.testing.assert_array_equal(rm.to_value(function(rm.Node(x), 1)), function(x, 1))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.insert(x, 4, 0, 0),
        lambda x: np.insert(x, [0, 1], [1, 2, 3], 1),
        lambda x: np.insert(x, [[0]], 0),
        lambda x: np.delete(x, 3, 0),
        lambda x: np.delete(x, True, 0),
        lambda x: np.delete(x, [0.5], 0),
        lambda x: np.compress([0, 0, 0, 1], x, 0),
        lambda x: np.compress([[1]], x),
        lambda x: np.resize(x, (-1, -2)),
        lambda x: np.repeat(x, [1, -1, 1], 0),
        lambda x: np.choose([-1], x),
        lambda x: np.choose([0.0], x),
        lambda x: np.piecewise(x, [x > 0], [1, 2, 3]),
        lambda x: np.add.reduceat(x, [0, 3]),
        lambda x: np.quantile(x, 1.5),
        lambda x: np.partition(x, [0, 4]),
    ],
)
def test_what_numpy_refuses(call, device):
    with pytest.raises((IndexError, TypeError, ValueError)) as expected:
        call(np.ones((3, 4)))
    with pytest.raises(expected.type):
        call(rm.Variable(np.ones((3, 4))))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_a_large_transform_in_32_bits(name, norm):
    x = np.random.randn(40, 90).astype(np.float32)
    found, expected = (getattr(np.fft, name)(a, 70, 0, norm) for a in (rm.Node(x), x.astype(float)))
    assert found.real.dtype == np.float32
    assert_close(found, expected)


def test_odd_arguments_mean_what_they_do_to_numpy(device):
    x, zeros = np.random.randn(4, 1), np.full(N, -0.0, np.float32)
    values = np.ones((1, 4, 1))
    assert_close(np.insert(rm.Variable(x), [0], values, -1), np.insert(x, [0], values, -1))
    assert_close(np.triu(rm.Variable(x * x.T), np.uint8(0)), np.triu(x * x.T))
    assert np.signbit((rm.Variable(zeros) // 2).as_ndarray()).all()
    with pytest.raises(ValueError):
        np.piecewise(rm.Variable(np.ones((2, 2))), [np.eye(2) > 0, np.arange(2) > 0], [1, 2])


@pytest.mark.parametrize("length", [40, 400])
def test_the_smallest_of_a_partition_get_the_gradient(length, device):
    values = np.random.permutation(3 * length).reshape(length, 3)
    x = rm.Variable(values)
    least = np.partition(x, 4, 0)[:5]
    ranked = np.sort(values, 0)
    np.testing.assert_array_equal(np.sort(least.as_ndarray(), 0), ranked[:5])
    np.testing.assert_array_equal(rm.to_value(least.sum().grad().get(x)), values <= ranked[4])
