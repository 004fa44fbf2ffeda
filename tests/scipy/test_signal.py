"""Convolutions of any rank, against SciPy's."""

import tracemalloc

import numpy as np
import pytest
import scipy.signal

import renomlike as rm
from renomlike.scipy import signal

from ..helpers import assert_close

RNG = np.random.default_rng(0)


def draw(shape, dtype=float):
    real, imag = RNG.standard_normal((2, *shape))
    return (real + 1j * imag if dtype is complex else real).astype(dtype)


def check(function, reference, a, b, tolerance):
    """The result is linear in each input, so SciPy gives its slope in any direction."""
    y, pullback = rm.vjp(function, a, b)
    a, b = (x.astype(np.result_type(x, float)) for x in (a, b))
    assert_close(y, reference(a, b), tolerance)
    dy = draw(y.shape, complex if y.dtype.kind == "c" else y.dtype)
    (da, db), u, v = pullback(dy), draw(a.shape), draw(b.shape)
    for gradient, direction, change in (da, u, reference(u, b)), (db, v, reference(a, v)):
        expected = np.sum(dy * change)
        error = np.sum(gradient * direction) - (
            expected if gradient.dtype.kind == "c" else expected.real
        )
        assert abs(error) <= tolerance * np.linalg.norm(dy * change)


@pytest.mark.parametrize("method", ["auto", "direct", "fft"])
@pytest.mark.parametrize(
    "first, second, mode, dtype",
    [
        ((9, 8, 7), (3, 2, 3), "same", float),
        ((2, 3, 1), (4, 5, 6), "valid", complex),
        ((7, 2), (3, 6), "full", complex),
        ((7, 6), (3, 2), "same", complex),
        ((3,), (20,), "same", float),
        ((3, 14, 13), (2, 3, 12), "full", complex),
        ((30, 4), (28, 3), "valid", float),
    ],
)
def test_any_rank_and_either_order(first, second, mode, dtype, method, device):
    check(
        lambda a, b: signal.correlate(a, b.conj(), mode, method),
        lambda a, b: scipy.signal.correlate(a, b.conj(), mode, "direct"),
        draw(first),
        draw(second, dtype),
        1e-12,
    )


@pytest.mark.parametrize("kernel, mode", [((3, 3), "same"), ((5, 4), "valid"), ((17, 13), "full")])
def test_an_image_keeps_all_32_bits(kernel, mode, device):
    rm.config.set(tf32=True)
    check(
        lambda a, b: signal.convolve2d(a, b, mode, "wrap"),
        lambda a, b: scipy.signal.convolve2d(a, b, mode, "wrap"),
        draw((131, 150), np.float32),
        draw(kernel, np.float32),
        1e-5,
    )


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize("shapes", [((2, 3), (8, 7)), ((7, 6), (4, 3))])
def test_zeros_round_either_of_two_matrices(name, mode, shapes, device):
    ours, theirs = (getattr(package, name) for package in (signal, scipy.signal))
    check(lambda a, b: ours(a, b, mode), lambda a, b: theirs(a, b, mode), *map(draw, shapes), 1e-12)


@pytest.mark.parametrize("shape", [(30,), (9, 8), (6, 7, 5)])
def test_direct_sums_keep_nan_and_infinity_local(shape, device, float64):
    a, b = draw(shape), draw((3,) * len(shape))
    a.flat[[1, -2]] = np.nan, np.inf
    y = signal.convolve(rm.Node(a), b, method="direct").as_ndarray()
    np.testing.assert_allclose(y, scipy.signal.convolve(a, b, method="direct"), 1e-10)


def test_bad_calls():
    with pytest.raises(ValueError, match="convolve: method is 'quick'"):
        signal.convolve(rm.Node([1, 2]), [1], method="quick")
    with pytest.raises(ValueError, match=r"correlate: got shapes \(2,\) and \(0,\)"):
        signal.correlate(rm.Node([1, 2]), [])


@pytest.mark.parametrize("shape, axis", [((9,), -1), ((1,), 0), ((2, 7, 3), 1)])
@pytest.mark.parametrize("taps", [(1, 2), (4, 1), (3, 3)])
def test_a_filter_from_a_given_state(shape, axis, taps, device):
    def total(lfilter, *inputs):
        y, state = lfilter(*inputs[:3], axis, inputs[3])
        return np.sum(np.sin(y).imag) + np.sum(state * np.arange(state.shape[-1])).real

    states = list(shape)
    states[axis] = max(taps) - 1
    inputs = draw(taps[:1]), draw(taps[1:], complex) / 4 + 1, draw(shape) / 9, draw(states) / 9
    value, gradients = rm.value_and_grad(total, (1, 2, 3, 4))(signal.lfilter, *inputs)
    assert_close(value, total(scipy.signal.lfilter, *inputs), 1e-10)
    steps = [1e-6 * draw(x.shape, complex if np.iscomplexobj(x) else float) for x in inputs]
    ahead, behind = (
        total(scipy.signal.lfilter, *map(move, inputs, steps)) for move in (np.add, np.subtract)
    )
    change = sum(np.sum(g * step).real for g, step in zip(gradients, steps, strict=True))
    assert np.isclose(change, (ahead - behind) / 2, 1e-5, 0)


def test_a_sharp_filter_of_32_bit_values(device):
    (b, a), x = scipy.signal.butter(6, 0.02), draw((2000,), np.float32)
    y = signal.lfilter(b, a, rm.Variable(x))
    assert y.dtype == np.float32
    assert_close(y, scipy.signal.lfilter(b, a, x), 1e-5)


@pytest.mark.parametrize(
    "a, x",
    [([1, -1.8, 0.9], [1, 2, 3, np.nan, 1]), ([1, -10], [0.0] * 400 + [1, 1])],
    ids=["nan", "unstable"],
)
def test_a_filter_looks_only_back(a, x, device, float64):
    y = signal.lfilter([1], a, rm.Variable(x))
    np.testing.assert_allclose(y.as_ndarray(), scipy.signal.lfilter([1], a, x))


def test_a_long_echo_takes_no_memory_for_each_delay():
    def total(gain):
        return np.sum(signal.lfilter([1], np.hstack([1, np.zeros(199), -gain]), x))

    x = np.zeros(10_000)
    x[0], echoes = 1, np.arange(50)
    assert_close(rm.grad(total)(0.5), np.sum(echoes * 0.5 ** (echoes - 1.0)), 1e-12)
    tracemalloc.start()
    rm.grad(total)(0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * x.nbytes


def test_mapped_filters_and_their_hessians(device):
    def looped(a):
        y = [0.0] * 4
        for value in x:
            y.append((value - sum(a[k] * y[-k] for k in range(1, 5))) / a[0])
        return np.sum(np.stack(y[4:]) ** 2)

    x, filters = np.array([1.0, -2.0, 0.5]), np.random.uniform(1, 2, (2, 5))
    found = rm.vmap(rm.hessian(lambda a: np.sum(signal.lfilter([1], a, x) ** 2)))(filters)
    assert_close(found, rm.vmap(rm.hessian(looped))(filters), 1e-10)
