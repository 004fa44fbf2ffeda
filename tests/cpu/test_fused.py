"""Compiled formulas give what NumPy gives, whatever the layout."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import renomlike as rm
from renomlike.cpu import blocks, crew, fused, jit, loops, threads

from ..helpers import assert_close

pytest.importorskip("numba")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPILED, PLAN = loops.compiled.__wrapped__, fused._plan.__wrapped__
SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, -np.nan, 1e-40, 88.72, 709.78, -87.3, -708.3]


def transcendental(x):
    return np.exp(x), np.expm1(x), np.log(x), np.log1p(x), np.tanh(x), np.hypot(x, x / 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_good_to_a_few_last_places(dtype):
    noise = np.random.randn(2000)
    x = np.r_[noise, noise * 30, noise * 300, noise / 1e4, 10 ** (noise * 15), SPECIAL].astype(
        dtype
    )
    info = np.finfo(dtype)
    for actual, exact in zip(
        fused.evaluate(transcendental, x), transcendental(x.astype(np.longdouble)), strict=True
    ):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, exact.astype(dtype), 4 * info.eps, info.tiny)


def inverses(x):
    return np.arcsin(x), np.arccos(x), np.arctan(x), np.arctanh(x), np.expm1(x), np.log1p(x)


def hyperbolic(x):
    return np.sinh(x), np.cosh(x)


def assert_within_a_few_places(actual, exact):
    exact = exact.astype(actual.dtype)
    np.testing.assert_allclose(
        actual, exact, 3 * np.finfo(actual.dtype).eps, 1e-44 * (actual.itemsize == 4)
    )
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("formula", [inverses, hyperbolic])
@pytest.mark.parametrize("rare", [[], [*SPECIAL, 89.4, -710.4]])
def test_inverse_and_hyperbolic_functions_keep_their_digits(dtype, formula, rare):
    noise = np.random.uniform(-1, 1, 2000)
    x = np.r_[noise, noise * 80, noise**15, 1 - noise**16, -0.0, rare].astype(dtype)
    for pair in zip(fused.evaluate(formula, x), formula(x.astype(np.longdouble)), strict=True):
        assert_within_a_few_places(*pair)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_angles_of_all_pairs(dtype):
    noise, largest = np.random.randn(150), np.finfo(dtype).max
    x = np.r_[noise, noise**19, SPECIAL, largest, -largest].astype(dtype)
    exact = np.arctan2(x[:, None], x, dtype=np.longdouble)
    assert_within_a_few_places(fused.evaluate(np.arctan2, x[:, None], x), exact)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_of_ten_have_whole_logarithms(dtype):
    digits = np.arange(5000) % 11
    np.testing.assert_array_equal(fused.evaluate(np.log10, (10**digits).astype(dtype)), digits)


def circular(x):
    return np.sin(x), np.cos(x), np.tan(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rare", [[], [1e10, -1e30, np.inf, np.nan]])
def test_sines_are_good_near_their_roots_and_far_out(dtype, rare):
    quarters = np.r_[-1000:1000, np.random.randint(1 << 28, size=1000)] * np.pi / 2
    x = np.r_[quarters, np.random.randn(2000) * 3, -0.0, 1e-30, rare].astype(dtype)
    pairs = zip(fused.evaluate(circular, x), circular(x.astype(np.longdouble)), strict=True)
    for actual, exact in pairs:
        np.testing.assert_allclose(actual, exact.astype(dtype), 2 * np.finfo(dtype).eps)


def remainders(a, b):
    return np.fmod(a, b), a % b, a // b, np.hypot(a, b) * 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_ordinary", [False, True])
def test_remainders_are_exact(dtype, is_ordinary):
    noise = np.random.randn(60)
    x = np.r_[noise, 10 ** (noise * 5), np.arange(-9, 9) / 10, 2**29 + 64, SPECIAL].astype(dtype)
    x = x[(abs(x) > 1e-3) & (abs(x) < 1e3)] if is_ordinary else x
    given = x[:, None], x
    for actual, expected in zip(
        fused.evaluate(remainders, *given), remainders(*given), strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


def exact(a, b):
    tests = a > b, a >= b, a < b, a <= b, a == b, a != b, np.isnan(a), np.isinf(a)
    logic = (a > 0) & (b > 0), (a > 0) | (b > 0), ~(a > 0)
    return (
        *(a + b, a - b, a * b, a / b, -a, abs(a), np.sqrt(a), np.sign(a), np.square(a)),
        *(np.maximum(a, b), np.minimum(a, b), np.clip(a, b, 1), np.where(a, b, 2), (a > 0) - b),
        *(np.where(test, a, 7) for test in tests + logic),
    )


def test_operators_are_exact():
    a, b = (np.tile(each.ravel(), 30) for each in np.meshgrid(*[np.float32(SPECIAL)] * 2))
    for actual, expected in zip(fused.evaluate(exact, a, b), exact(a, b), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@st.composite
def operands(draw, shape, broadcasts=True):
    """An array that broadcasts to the shape: transposed, and perhaps sliced or reversed."""
    own = [draw(st.sampled_from([n, n, n, 1])) if broadcasts else n for n in shape]
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    spare = draw(st.integers(0, 1))
    memory = np.random.randn(*(own[axis] * abs(steps[axis]) + spare for axis in order))
    whole = memory.astype(np.float32).transpose(np.argsort(order))
    return whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, own))]


def blend(a, b, c):
    return a * b + c


@pytest.mark.parametrize("use_numba", [True, False])
@settings(max_examples=30)
@given(st.data(), st.sampled_from([(3, 35, 40), (9, 8, 6, 10), (1400, 1, 3)]))
def test_any_layout_and_any_axes(monkeypatch, use_numba, data, shape):
    rm.config.set(use_numba=use_numba)
    monkeypatch.setattr(blocks, "ELEMENTS", data.draw(st.sampled_from([7, 100, 1000])))
    monkeypatch.setattr(jit, "build", lambda loop, signature: loop)  # Python checks each index.
    monkeypatch.setattr(loops, "compiled", COMPILED)  # No cache may keep those.
    monkeypatch.setattr(fused, "_plan", PLAN)
    monkeypatch.setattr(threads, "LOOP_GRAIN", 100)
    monkeypatch.setattr(loops, "_LEAST_RUN", 8)
    monkeypatch.setattr(loops, "_NARROW_RUN", 16)
    monkeypatch.setattr(crew, "share", lambda team, n: range(n))
    monkeypatch.setattr(threads, "count", lambda: 1)
    a, b = data.draw(operands(shape)), np.broadcast_to(data.draw(operands(shape)), shape)
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1)))))
    values = blend(a.astype(np.float64), b, 0.5)
    assert_close(fused.evaluate(blend, a, b, 0.5), values, 1e-6)
    mean = fused.total(blend, a, b, 0.5, axes=axes, factor=1 / fused.count(shape, axes))
    assert_close(mean, values.mean(axes, keepdims=True), 1e-6)
    assert_close(fused.total(blend, a, b, 0.5, axes=axes), values.sum(axes, keepdims=True), 1e-6)
    monkeypatch.setattr(fused, "SHARED", 0)
    target = data.draw(operands(shape, broadcasts=False))
    expected = target * b
    fused.store(target, b, np.multiply)
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_maximum_keeps_nan(axis):
    x = np.random.choice(SPECIAL[:6] + [-5] * 99, (100, 50)).astype(np.float32)
    x[3, 4], x[5, 6], x[7], x[:, 8] = np.nan, -np.nan, -np.inf, -np.inf
    np.testing.assert_array_equal(
        fused.peak(fused.itself, x, axes=(axis,)), x.max(axis, keepdims=True)
    )


def test_a_complex_constant_is_left_to_numpy():
    x = rm.Node(np.ones(200_000))
    assert (rm.to_value(x + 1j * x) == 1 + 1j).all()


def test_a_users_formula_is_run_afresh_on_each_call():
    factors = iter([2, 3])

    class Scaled(rm.Pointwise):
        @staticmethod
        def forward(xp, x):
            return x * next(factors) + 1

    assert [Scaled(np.ones(10_000)).as_ndarray()[0] for _ in range(2)] == [3, 4]


@pytest.mark.parametrize("function", [rm.gelu, rm.swish, lambda x: np.logaddexp(x, -x * x)])
def test_activations_agree_with_numpy(function):
    x, results = rm.Variable(np.r_[SPECIAL, 4 * np.random.randn(10_000)]), []
    for use_numba in (True, False):
        rm.config.set(use_numba=use_numba)
        y = function(x)
        results.append([y.as_ndarray(), y.grad(2).get(x)])
    np.testing.assert_allclose(*results, 1e-5, 1e-6)


@pytest.mark.parametrize("use_numba", [True, False])
def test_a_sum_over_no_axis(use_numba):
    rm.config.set(use_numba=use_numba)
    x = np.random.rand(400_000).astype(np.float32)
    assert np.array_equal(rm.sum(x, ()), x)


def test_data_as_it_lies_in_a_file():
    x = np.random.rand(150_000).astype(np.float32)
    unaligned = np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1)
    for data in (unaligned, x.astype(x.dtype.newbyteorder())):
        assert np.array_equal(rm.Node(x) * data, x * x)
        assert np.array_equal(rm.grad(lambda a: np.sum(a * a))(data), 2 * x)
