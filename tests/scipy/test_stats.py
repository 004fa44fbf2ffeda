"""Each method of each distribution, against SciPy's values and their differences."""

import numpy as np
import pytest
import scipy.integrate
import scipy.stats

import renomlike as rm
from renomlike.scipy import stats

from ..helpers import assert_close

STEP = 1e-6
REALS, COUNTS = np.array([-2.3, 0.9, 1.6, 4.1]), np.array([-1, 0, 1, 2.5, 3, 9])
SHAPES = {"p": 0.3, "a": 1.7, "b": 2.6}
COVARIANCE = np.array([[2, 0.5], [0.5, 1]])


def assert_like_scipy(call, *inputs):
    """``call(package, *inputs)``. Where SciPy's values are infinite the gradient must be 0."""
    inputs = [np.asarray(x, float) for x in inputs]
    expected = call(scipy.stats, *inputs)
    y, pullback = rm.vjp(lambda *xs: call(stats, *xs), *inputs)
    assert_close(y, expected, 1e-10)
    weights = np.random.uniform(1, 2, y.shape)
    for i, gradient in enumerate(pullback(weights)):
        step = np.random.uniform(STEP, 2 * STEP, gradient.shape)
        ends = [
            call(scipy.stats, *inputs[:i], inputs[i] + s, *inputs[i + 1 :]) for s in (step, -step)
        ]
        change = np.subtract(*np.where(np.isfinite(expected), ends, 0)) / 2
        assert_close(np.sum(gradient * step) / STEP, np.sum(weights * change) / STEP, 1e-6)


@pytest.mark.parametrize(
    "name", [n for n in stats.__all__ if hasattr(getattr(scipy.stats, n), "a")]
)
def test_one_variable(name):
    check_every_method(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["norm", "uniform", "poisson", "skewnorm"])
def test_one_variable_on_the_gpu(name, gpu):
    check_every_method(name)


@pytest.mark.gpu
def test_the_host_does_not_go_through_the_masks_of_parameters(gpu, monkeypatch):
    counts = rm.constant(np.arange(100) % 7.0).to_gpu()
    n = rm.Variable(np.full(counts.shape, 2.5)).to_gpu()
    sizes, broadcast_to = [], np.broadcast_to

    def on_host(array, shape):
        sizes.append(np.prod(shape) if np.result_type(array).kind == "b" else 1)
        return broadcast_to(array, shape)

    with monkeypatch.context() as patch:
        patch.setattr(np, "broadcast_to", on_host)
        y = stats.nbinom.logpmf(counts, n, 0.25)
    assert max(sizes) == 1
    assert_close(y, scipy.stats.nbinom.logpmf(counts.as_ndarray(), 2.5, 0.25), 1e-5)


def called(frozen, method, x):
    call = getattr(frozen, method)
    return call() if method in ("median", "entropy") else np.stack(call(x))


def check_every_method(name):
    theirs = getattr(scipy.stats, name)
    names = (theirs.shapes or "").replace(",", " ").split()
    counts = [5] * ("n" in names)
    shapes = [SHAPES.get(each, 3.4) for each in names if each != "n"]
    for method in getattr(stats, name).methods:
        if isinstance(theirs, scipy.stats.rv_discrete):
            assert_like_scipy(
                lambda p, *xs, m=method: getattr(getattr(p, name), m)(COUNTS, *counts, *xs), *shapes
            )
        else:
            assert_like_scipy(
                lambda p, x, *xs, m=method: called(getattr(p, name)(*xs), m, x),
                [0.1, 0.8] if method in ("ppf", "isf", "interval") else REALS,
                *(*shapes, 0.4, 1.5),
            )


@pytest.mark.parametrize(
    "call",
    [
        lambda p, x, v, a: p.multivariate_normal.logpdf(x, v, a @ a.T),
        lambda p, x, v, a: p.multivariate_normal([0, 1], cov=v).pdf(x[0]),
        lambda p, x, v, a: p.multivariate_normal.entropy(v, a @ a.T),
        lambda p, x, v, a: p.multivariate_normal.logpdf(x[:, :1] * v, None, np.outer(v, v), True),
        lambda p, x, v, a: p.multivariate_t.logpdf(x, v, a @ a.T, df=a[0, 0]),
        lambda p, x, v, a: p.multivariate_t(v, a @ a.T, np.inf, allow_singular=True).logpdf(x),
        lambda p, x, v, a: p.t.logpdf(x, np.array([3, np.inf]), v, a[0, 0]),
        lambda p, x, v, a: p.dirichlet.logpdf(a / a.sum(0), v) + p.dirichlet.entropy(v),
        lambda p, x, v, a: p.multinomial.logpmf([[1, 2], [3, 0]], 3, v / v.sum()),
    ],
)
def test_vectors(call, device):
    assert_like_scipy(call, np.random.randn(3, 2), [0.7, 1.2], COVARIANCE)


@pytest.mark.parametrize("name", ["gamma", "chi2", "weibull_min", "f", "beta", "t", "cauchy"])
def test_a_curve_is_fitted_up_to_the_ends_of_the_support(name):
    shapes = [3.4] * getattr(scipy.stats, name).numargs
    points = [0, 0.5, 1] + [np.inf] * (name in ("t", "cauchy"))
    assert_like_scipy(lambda p, *xs: getattr(p, name).pdf(points, *xs[1:], 0, xs[0]), 1.5, *shapes)
    for inverse in ("ppf", "isf"):
        assert_like_scipy(
            lambda p, *xs, m=inverse: called(getattr(p, name)(*xs[1:], 0, xs[0]), m, [0, 0.3, 1]),
            *(1.5, *shapes),
        )


@pytest.mark.parametrize("name", ["genextreme", "genpareto"])
@pytest.mark.parametrize("c", [-0.6, 0.0, 0.6])
def test_a_support_that_depends_on_the_shape(name, c, device):
    for method in getattr(stats, name).methods:
        assert_like_scipy(
            lambda p, *xs, m=method: getattr(getattr(p, name), m)(*xs), REALS, c, 0.4, 1.5
        )


def test_counts_of_eight_bits_lose_nothing():
    k, n = np.uint8([0, 100, 255]), np.uint8(255)
    found, slope = rm.jvp(lambda p: stats.binom.logpmf(k, n, p), (0.5,), (1.0,))
    assert_close(found, scipy.stats.binom.logpmf([0, 100, 255], 255, 0.5), 1e-12)
    assert_close(slope, 4.0 * k - 510, 1e-12)


def test_a_frozen_distribution_takes_what_scipys_takes():
    assert_like_scipy(lambda p, x, mean: p.norm(mean).pdf(x=x), REALS, 0.5)
    for flat in np.ones((2, 2)), rm.Node(np.ones((2, 2))):
        entropy = stats.multivariate_normal(cov=flat, allow_singular=True).entropy()
        assert np.isclose(entropy, scipy.stats.norm(scale=2**0.5).entropy())


def test_a_covariance_gets_a_symmetric_gradient():
    found = rm.grad(stats.multivariate_normal.entropy, 1)(None, COVARIANCE)
    assert_close(found, np.linalg.inv(COVARIANCE) / 2, 1e-12)


def test_parameters_that_make_no_sense_give_nan(device):
    with np.errstate(invalid="ignore"):
        assert np.isnan(rm.value_and_grad(stats.norm.cdf, 2)(1.0, 0.0, -1.0)).all()
        assert np.isnan(rm.value_and_grad(stats.bernoulli.sf, 1)(0, 1.5)).all()
        assert np.isnan(rm.value_and_grad(stats.expon.ppf)(-0.5)).all()


def test_other_methods_are_scipys_and_lose_no_gradient():
    assert stats.norm(rm.Node(2.0)).mean() == stats.norm.median(2) == 2
    for call in (stats.norm.rvs, lambda x: stats.norm(x).rvs()):
        with pytest.raises(TypeError, match=r"stats\.norm\.rvs cannot be differentiated"):
            call(rm.Variable(1.0))
    with pytest.raises(TypeError, match=r"stats\.gamma: missing .*'a'"):
        stats.gamma.pdf(rm.Variable(1.0))


@pytest.mark.parametrize(("z", "a"), [(-3.0, 3.0), (-1.01, 3.0), (-9.0, 0.5), (-0.2, 40.0)])
def test_the_light_tail_of_a_skewed_normal(z, a):
    density = scipy.stats.skewnorm(a).pdf
    area = scipy.integrate.quad(density, z - 5, z, epsabs=0, epsrel=1e-12)[0]
    expected = np.log(area), density(z) / area
    assert_close(rm.value_and_grad(stats.skewnorm.logcdf)(z, a), expected, 1e-10)
    assert_close(rm.vjp(stats.skewnorm.sf, -z, -a)[0] / area, 1, 1e-10)


def test_a_skewed_tail_that_underflows_has_no_slope():
    assert rm.grad(stats.skewnorm.sf)(40.0, 0.5) == 0


def test_the_far_quantiles_of_cauchy():
    assert_close(rm.value_and_grad(stats.cauchy.ppf)(1e-18)[0], -1e18 / np.pi, 1e-14)


@pytest.mark.parametrize(
    ("name", "counts", "edge", "slopes"),
    [
        ("poisson", (), 0.0, [-1, 1, 0]),
        ("bernoulli", (), 1.0, [-1, 1, 0]),
        ("binom", (2,), 1.0, [0, -2, 2]),
        ("nbinom", (3,), 1.0, [3, -3, 0]),
        ("geom", (), 1.0, [0, 1, -1]),
    ],
)
def test_the_slope_of_a_mass_whose_outcome_is_certain(name, counts, edge, slopes, device):
    def masses(p):
        return getattr(stats, name).pmf(np.arange(3), *counts, p)

    assert_close(rm.vjp(masses, edge)[0], masses(edge), 1e-12)
    assert_close(rm.jacobian(masses)(edge), slopes, 1e-12)


def test_many_trials_that_all_fail():
    assert rm.value_and_grad(stats.binom.pmf, 2)(1000, 2000, 0.0) == (0, 0)
    assert_close(rm.hessian(stats.binom.pmf, 2)(2, 5, 0.0), 20, 1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda p, x: p.t.cdf(x, np.inf) + p.t.ppf(x, np.inf),
        lambda p, x: p.lognorm.ppf([0, 0.2], x) + p.lognorm.isf([1, 0.7], x),
        lambda p, x: sum(getattr(p.gumbel_r, m)(x, [1000, 0]) for m in ("pdf", "sf", "logsf")),
        lambda p, x: p.gumbel_r.cdf(x, [1000, 0]),
    ],
)
def test_limits_have_finite_slopes(call):
    with np.errstate(over="ignore"):
        assert_like_scipy(call, 0.4)


@pytest.mark.parametrize("singular", [False, True])
def test_a_diagonal_covariance(singular, device):
    for variances in 0.5, [1, 2, 3, 4]:
        assert_like_scipy(
            lambda p, *xs: p.multivariate_normal.logpdf(*xs, singular), np.eye(4), REALS, variances
        )


def test_a_diagonal_covariance_needs_no_matrix():
    x = np.random.randn(200_000)
    assert_close(rm.grad(stats.multivariate_normal.logpdf)(x, 0 * x, 2.0), -x / 2, 1e-12)


def test_a_covariance_object():
    given = scipy.stats.Covariance.from_cholesky(np.linalg.cholesky(COVARIANCE))
    assert_like_scipy(lambda p, mean: p.multivariate_normal(mean, given).logpdf([1, 2]), [0.5, 1])


@pytest.mark.parametrize("a, b", [(0, np.inf), (-np.inf, 1), (-np.inf, np.inf), (30, 50), (-9, -8)])
def test_a_truncated_normal_in_either_tail(a, b, device):
    x = np.clip([-8.5, 0.5, 31], a + 0.1, b - 0.1)
    assert_like_scipy(lambda p, *xs: p.truncnorm.logpdf(x, *xs), a, b, 0.01, 1)
