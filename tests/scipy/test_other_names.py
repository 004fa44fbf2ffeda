"""The modules stand in for SciPy's: a name that we lack is SciPy's, and loses no gradient."""

import pickle

import numpy as np
import pytest
import scipy

import renomlike as rm
import renomlike.scipy

from ..helpers import assert_close

CALLS = {
    "linalg.hankel": lambda p, x: p.linalg.hankel(x),
    "signal.detrend": lambda p, x: p.signal.detrend(data=x),
    "integrate.simpson": lambda p, x: p.integrate.simpson(x),
    "special.factorial": lambda p, x: p.special.factorial(x),
    "struve": lambda p, x: p.special.struve(1, x),
    "stats.skew": lambda p, x: p.stats.skew(x),
    "stats.rice.logpdf": lambda p, x: p.stats.rice.logpdf(1, x),
    "stats.rice.mean": lambda p, x: p.stats.rice(x).mean(),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_are_scipys_and_history_is_refused_by_name(name, device):
    x = np.array([1.0, 2.0, 4.0])
    for given in x, rm.constant(x) * 1:
        assert_close(CALLS[name](renomlike.scipy, given), CALLS[name](scipy, x), 1e-5)
    with pytest.raises(TypeError, match=f"{name} cannot be differentiated"):
        CALLS[name](renomlike.scipy, rm.Variable(x))


def test_functions_pickle_and_take_our_distributions():
    stats = renomlike.scipy.stats
    assert pickle.loads(pickle.dumps(stats.fit)) is stats.fit
    found = stats.fit(stats.norm, [1.0, 2.0, 3.0], [(0, 5), (0.1, 5)])
    assert_close(found.params, [2, np.std([1, 2, 3])], 1e-2)


def test_a_class_that_would_drop_a_gradient_is_left_in_scipy():
    with pytest.raises(AttributeError, match="gaussian_kde takes no gradient; import it from"):
        renomlike.scipy.stats.gaussian_kde(rm.Variable([1.0, 2.0]))


def test_exceptions_are_scipys_own_and_unknown_names_are_missing():
    assert renomlike.scipy.linalg.LinAlgError is np.linalg.LinAlgError
    assert renomlike.scipy.stats.qmc is scipy.stats.qmc
    assert not hasattr(renomlike.scipy.stats, "normel")


def test_a_refusal_names_the_function_of_numpy_that_differentiates():
    with pytest.raises(TypeError, match=r"np\.linalg\.svd differentiates"):
        renomlike.scipy.linalg.svd(rm.Variable(np.eye(2)))
    with pytest.raises(TypeError, match=r"np\.trapezoid differentiates"):
        renomlike.scipy.integrate.trapezoid(rm.Variable(np.ones(2)))
