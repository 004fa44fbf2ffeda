"""`rm.gradcheck` passes right gradients and describes wrong ones."""

import numpy as np
import pytest

import renomlike as rm

X = np.array([[0.5, -1.0, 2.0]])


def cube_with(gradient):
    class Cube(rm.Op):
        forward = staticmethod(lambda xp, x: x * x * x)
        gradients = staticmethod(lambda xp, dy, y, x: (lambda: gradient(dy, x),))

    return Cube


def test_right_gradients_pass(device):
    assert rm.gradcheck(cube_with(lambda dy, x: 3 * x * x * dy), X, order=2)
    assert rm.gradcheck(lambda a, b: {"y": [a * b, -a]}, rm.Node(X), [2.0], order=2)
    assert rm.gradcheck(rm.softmax_cross_entropy, X, np.array([2]))


def test_the_report_names_the_input_the_element_and_both_values(device):
    cube = cube_with(lambda dy, x: 3 * x * x * dy * (x < 1))
    with pytest.raises(AssertionError) as error:
        rm.gradcheck(lambda a, b: a + cube(b), X, X)
    title, summary, element, _ = str(error.value).splitlines()
    assert title == f"gradcheck: the first derivative is wrong on the {device.upper()}"
    assert summary == "input 1 (1, 3): 1 of 3 elements differ"
    assert "[0, 2] backward gives" in element and "finite differences" in element


@pytest.mark.parametrize(
    "gradient",
    [
        lambda dy, x: 3 * x * x,
        lambda dy, x: 3.001 * x * x * dy,
        lambda dy, x: dy * np.nan,
        lambda dy, x: (3 * x * x * dy)[:, ::-1],
    ],
    ids=["ignores dy", "slightly off", "nan", "permuted"],
)
@pytest.mark.parametrize("scale", [1, 1e-7])
def test_wrong_gradients_fail(gradient, scale):
    with pytest.raises(AssertionError, match="first derivative"):
        rm.gradcheck(lambda x: scale * cube_with(gradient)(x), X)


@pytest.mark.parametrize(
    ("gradient", "culprit"),
    [
        (lambda dy, x: 3 * x * rm.to_value(x) * dy, "input 0"),
        (lambda dy, x: 3 * x * x * rm.to_value(dy), "dy of result 0"),
    ],
)
def test_a_formula_that_leaves_the_graph_fails_only_at_second_order(gradient, culprit):
    assert rm.gradcheck(cube_with(gradient), X)
    with pytest.raises(AssertionError, match=f"second derivative.*\n{culprit}"):
        rm.gradcheck(cube_with(gradient), X, order=2)


def test_a_missing_gradient_is_named():
    with pytest.raises(AssertionError, match="no gradient"):
        rm.gradcheck(lambda x: rm.Node(x.as_ndarray() * 2), X)


def test_dropout_passes_and_nothing_is_left_changed(device):
    with rm.no_grad():
        assert rm.gradcheck(lambda x: rm.dropout(x * x), np.ones(6))
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert rm.config.precision == np.float32


def test_large_empty_and_flat_functions_pass():
    assert rm.gradcheck(np.tanh, np.random.randn(100, 100))
    assert rm.gradcheck(np.tanh, np.zeros((0, 2)), order=2)
    assert rm.gradcheck(lambda x: x**3, np.zeros(2), order=2)
    assert rm.gradcheck(lambda x: rm.sum(rm.softmax(x)), X, order=2)


def test_bad_calls():
    with pytest.raises(ValueError, match="order"):
        rm.gradcheck(np.tanh, X, order=3)
    with pytest.raises(ValueError, match="step"):
        rm.gradcheck(np.tanh, X, step=0)
    with pytest.raises(ValueError, match="array of floats"):
        rm.gradcheck(np.tanh, np.arange(3))
    with pytest.raises(ValueError, match="infinite"):
        rm.gradcheck(lambda x: x + np.inf, [1.0])
    with pytest.raises(TypeError, match="must return a Node"):
        rm.gradcheck(rm.to_value, X)


class Conjugating(rm.Op):
    """A product whose gradient for z follows another convention than ours."""

    allows_complex = True

    @staticmethod
    def forward(xp, x, z):
        return x * z * z

    @staticmethod
    def gradients(xp, dy, y, x, z):
        return (lambda: dy * z * z), (lambda: dy * x * 2 * z.conj())


def test_complex_inputs_and_results_are_checked(device):
    x, z = np.array([1.0, 2.0]), np.array([1 + 2j, 0.5 - 1j])
    assert rm.gradcheck(lambda x, z: x * z * z, x, z, order=2)
    with pytest.raises(AssertionError, match=r"input 1 \(2, 2\): . of 4"):
        rm.gradcheck(lambda x, z: Conjugating(x, z).real, x, rm.Variable(z))
