"""Every slope in the table, against differences of SciPy's values."""

import numpy as np
import pytest
import scipy.special

import renomlike as rm
from renomlike.ops.special import op
from renomlike.ops.special.op import SLOPES
from renomlike.scipy import special

from ..helpers import assert_close

POINTS = {"zeta": (2.5, 0.7), "yn": (2.0, 0.7), "kn": (2.0, 0.7), "ndtri_exp": (-0.4,)}
POINTS |= {"eval_hermite": (3, 0.3), "eval_hermitenorm": (3, 0.3)}
STEP = 1e-5


def as_number(result):
    parts = result if isinstance(result, tuple) else [result]
    return sum((place + 1) * (y.real + 2 * y.imag) for place, y in enumerate(parts))


def trial(name):
    """The function with one real result, a point, and the arguments that have slopes."""
    slopes = SLOPES[name]
    return (
        lambda *inputs: as_number(getattr(scipy.special, name)(*inputs)),
        POINTS.get(name, (1.3, 2.4, 3.2, 0.3)[-len(slopes) :]),
        [position for position, slope in enumerate(slopes) if slope],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", "psi rgamma yn sici betainc stdtr exprel huber fresnel".split())
def test_the_gpu_agrees(name, gpu):
    function, point, positions = trial(name)
    value, gradients = rm.value_and_grad(function, positions)(*point)
    assert_close(value, function(*point), 1e-9)
    with rm.cuda.disable_cuda():
        assert_close(gradients, rm.grad(function, positions)(*point), 1e-9)


@pytest.mark.parametrize("name", ["erf", "exp1", "log1p", "dawsn", "loggamma", "psi", "spence"])
@pytest.mark.parametrize("z", [0.4 + 0.7j, 2.5 - 3j])
def test_complex_arguments(name, z, device):
    function = getattr(special, name)
    expected = (function(z + STEP) - function(z - STEP)) / (2 * STEP)
    assert_close(rm.grad(function, holomorphic=True)(z), expected, 1e-8)


@pytest.mark.parametrize("name", SLOPES)
def test_two_derivatives_in_each_argument(name):
    function, point, positions = trial(name)

    def gradient(*inputs):
        return np.array(rm.grad(function, positions)(*inputs))

    seconds = np.array(rm.hessian(function, positions)(*point))
    for row, position in enumerate(positions):
        ends = [
            (*point[:position], point[position] + step, *point[position + 1 :])
            for step in (STEP, -STEP)
        ]
        first, second = ((f(*ends[0]) - f(*ends[1])) / (2 * STEP) for f in (function, gradient))
        assert_close(gradient(*point)[row], first, 1e-7)
        assert_close(seconds[row], second, 1e-6)


@pytest.mark.parametrize(
    "name, family",
    [
        ("eval_legendre", np.polynomial.Legendre),
        ("eval_chebyt", np.polynomial.Chebyshev),
        ("eval_laguerre", np.polynomial.Laguerre),
        ("eval_hermite", np.polynomial.Hermite),
        ("eval_hermitenorm", np.polynomial.HermiteE),
    ],
)
def test_polynomials_of_low_and_high_degree_up_to_the_ends(name, family, device):
    def function(x):
        return getattr(scipy.special, name)(degrees, x)

    degrees, points = np.array([0, 1, 2, 3, 40]), np.array([-1.5, -1, 0, 0.3, 1])
    for order in range(4):
        expected = np.transpose([family.basis(n).deriv(order)(points) for n in degrees])
        assert np.allclose(rm.vmap(function)(points), expected, 1e-10, 1e-10)
        function = rm.jacobian(function)


def test_what_cupy_has_differentiates_twice_with_what_cupy_has(monkeypatch):
    theirs, compute, calls = pytest.importorskip("cupyx.scipy.special"), op.compute, {}

    def noting(xp, module, called, *inputs):
        calls.setdefault(name, set()).add(called)
        return compute(xp, module, called, *inputs)

    monkeypatch.setattr(op, "compute", noting)
    for name in SLOPES:
        if hasattr(theirs, name):
            function, point, positions = trial(name)
            rm.hessian(function, positions)(*point)
    assert calls["i1"] >= {"i0", "i1"}
    assert not [(name, f) for name in calls for f in calls[name] if not hasattr(theirs, f)]


def by_other_functions(name, x):
    """The first two derivatives, from functions of any order and hypergeometric ones."""
    sp, square = scipy.special, x * x / 4
    if name == "i1e":
        first = (sp.ive(0, x) + sp.ive(2, x)) / 2
        second = (3 * sp.ive(1, x) + sp.ive(3, x)) / 4 - 2 * np.sign(x) * first + sp.ive(1, x)
        return first - abs(sp.ive(1, x)), second
    if name == "ellipk":  # Far out SciPy's hyp2f1 loses digits, and Legendre's equation does not.
        first, far = sp.elliprd(0, 1, 1 - x) / 6, np.minimum(x, -2)
        second = (sp.ellipk(x) / 4 - (1 - 2 * x) * first) / (far * (1 - far))
        return first, np.where(x < -2, second, np.pi * 9 / 64 * sp.hyp2f1(2.5, 2.5, 3, x))
    return {
        "j1": lambda: (sp.jvp(1, x), sp.jvp(1, x, 2)),
        "i1": lambda: (sp.ivp(1, x), sp.ivp(1, x, 2)),
        "exprel": lambda: (sp.hyp1f1(2, 3, x) / 2, sp.hyp1f1(3, 4, x) / 3),
        "shichi": lambda: (sp.hyp0f1(1.5, square), x / 3 * sp.hyp0f1(2.5, square)),
    }[name]()


@pytest.mark.filterwarnings("ignore:divide by zero")  # The second result of shichi has a pole.
@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(
    "name, far",
    [
        ("j1", [1, 3, 30]),
        ("i1", [1, 3, -80]),
        ("i1e", [1, -3]),
        ("exprel", [1, 3, 88, -1e6]),
        ("shichi", [1, 3, -80]),
        ("ellipk", [1 - 2**-20, -7, -1e9]),
    ],
)
def test_two_derivatives_near_0_and_far_out(name, far, dtype, tolerance, device):
    def total(x):
        y = getattr(special, name)(x)
        return np.sum(y[0] if name == "shichi" else y)

    x = np.array([0, 1e-20, -1e-6, 1e-2, 0.999, -1.001, *far], dtype)
    first, pullback = rm.vjp(rm.grad(total), x)
    expected = by_other_functions(name, x.astype(float))
    # CUDA promises j0 and j1 only to 5e-12, and i1e's slopes are differences of terms near 1/4.
    floor = {"j1": 5e-12, "i1e": np.finfo(dtype).eps / 4}.get(name, 0) * (device == "gpu")
    found = np.array([first, *pullback(np.ones_like(x))])
    assert np.allclose(found, expected, tolerance, floor * (abs(x) > 1))


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_slopes_that_are_infinite(device):
    assert rm.grad(special.i1)(-800.0) == rm.grad(special.ellipk)(1.0) == np.inf


@pytest.mark.parametrize("a", [1e-2, 0.5, 30, 4000])
def test_the_shape_of_incomplete_functions_from_tail_to_tail(a):
    sp, q = scipy.special, np.array([1e-3, 0.3, 0.6, 0.999])
    for function in (
        lambda shape: sp.gammainc(shape, sp.gammaincinv(a, q)),
        lambda shape: sp.betainc(shape, 2, sp.betaincinv(a, 2, q)),
        lambda shape: sp.stdtr(shape + 1, sp.stdtrit(a + 1, q)),
    ):
        expected = (function(a * (1 + STEP)) - function(a * (1 - STEP))) / (2 * STEP * a)
        np.testing.assert_allclose(rm.jacobian(function)(float(a)), expected, 1e-4, 1e-12)


def test_slopes_where_the_plain_formula_fails(device):
    assert_close(rm.grad(special.log_ndtr)(-1e4), 1e4 + 1e-4, 1e-12)
    assert rm.grad(special.expit)(50.0) == pytest.approx(np.exp(-50), rel=1e-9, abs=0)
    assert rm.grad(special.xlogy, 1)(0.0, 0.0) == 0
    assert_close(rm.vmap(rm.grad(special.rgamma))(np.array([0.0, -3.0])), [1, -6], 1e-12)
    assert_close(rm.grad(special.j1)(0.0), 0.5, 1e-12)
    assert_close(rm.grad(special.boxcox, 1)(np.e, 0.0), 0.5, 1e-12)
    assert_close(rm.grad(special.logsumexp)(np.array([-np.inf, 800])), [0, 1], 0)
    assert_close(rm.grad(special.logsumexp)(np.full(2, -np.inf)), [0, 0], 0)


@pytest.mark.parametrize(
    "name, points, position",
    [
        ("binom", [(2, 5), (0, 1), (3, -1), (2.5, -2), (1.5, 3.5), (5, 2), (100, 102)], 0),
        ("binom", [(2, 5), (0, 1), (3, -1), (2.5, -2), (1.5, 3.5), (5, 2)], 1),
        ("poch", [(0, 1), (-2, 3), (-1, 2.5), (-3, 2), (0, 0), (-2, -1), (2, 3)], 0),
        ("poch", [(0, 1), (-2, 3), (-1, 2.5)], 1),
        ("beta", [(0.5, -0.5), (-2.25, 0.25), (1, 2), (-3, 1), (-3, 2), (-1, 1)], 0),
        ("beta", [(0.5, -0.5), (-2.25, 0.25), (1, 2), (3, -3)], 1),
        ("betaln", [(-3, 1), (-3, 2), (-1, 1), (1, 2), (-2.25, 0.5)], 0),
        ("betaln", [(1, -3), (3, -3), (1, 2)], 1),
    ],
)
def test_two_derivatives_at_the_zeros_of_a_ratio_of_gammas(name, points, position, device):
    function, at = getattr(scipy.special, name), np.array(points, float).T
    step = 1e-4 * np.eye(2)[position, :, None]
    before, middle, after = (function(*at + n * step) for n in (-1, 0, 1))
    slope = rm.grad(function, position)
    assert_close(rm.vmap(function)(*at), middle, 1e-9)
    assert_close(rm.vmap(slope)(*at), (after - before) / 2e-4, 1e-6)
    assert_close(rm.vmap(rm.grad(slope, position))(*at), (after - 2 * middle + before) / 1e-8, 1e-5)


def test_a_function_without_a_slope_is_refused_by_name():
    with pytest.raises(TypeError, match=r"^struve cannot be differentiated"):
        rm.grad(scipy.special.struve, 1)(1.0, 2.0)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 2e-6), (np.float64, 1e-13)])
def test_the_slope_of_digamma_on_the_whole_line(dtype, tolerance, device):
    x = np.array([-40.25, -3, -2.5, -1e-3, 0, 1e-9, 0.49, 0.5, 1, 7, 1e9, np.inf], dtype)
    slope = rm.vjp(special.digamma, x)[1](np.ones_like(x))[0]
    np.testing.assert_allclose(slope, scipy.special.zeta(2, x.astype(float)), tolerance)


@pytest.mark.parametrize("name", "erf erfcx gammaln psi log_ndtr ndtri j0 i0e".split())
def test_many_values_of_32_bits_are_rounded_as_those_of_64(name):
    pytest.importorskip("numba")
    function = getattr(scipy.special, name)
    sizes = np.r_[np.geomspace(1e-9, 1e5, 9000), np.linspace(0, 9, 9001), np.inf, np.nan, 1e-40]
    values, results = np.float32([sizes, -sizes]).T, []
    for dtype in np.float32, np.float64:
        rm.config.set(precision=dtype)
        with np.errstate(all="ignore"):
            y = function(x := rm.Variable(values))
            results.append(np.float32([y.as_ndarray(), y.grad(1).get(x)]))
    np.testing.assert_allclose(*results, 1.2e-7, 2e-45)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_logistic_values(dtype):
    rm.config.set(precision=dtype)
    values = np.r_[np.linspace(-80, 80, 70_000), 1e4, -1e4, np.inf, -np.inf, np.nan].astype(dtype)
    wide, tolerance = values.astype(float), 4 * np.finfo(dtype).eps
    below, above = scipy.special.expit(wide), scipy.special.expit(-wide)
    for function, slope in (scipy.special.expit, below * above), (scipy.special.log_expit, above):
        y = function(x := rm.Variable(values))
        np.testing.assert_allclose(y.as_ndarray(), function(wide), tolerance)
        np.testing.assert_allclose(y.grad(1).get(x), slope, tolerance)


def test_spence_along_both_sides_of_its_branch_cut():
    z = np.array([complex(-2, 0.0), complex(-2, -0.0)])
    expected = (special.spence(z - -STEP) - special.spence(z - STEP)) / (2 * STEP)
    assert_close(rm.vmap(rm.grad(special.spence, holomorphic=True))(z), expected, 1e-8)
