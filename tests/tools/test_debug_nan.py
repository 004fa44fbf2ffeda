"""`debug_nan` names the op and the line."""

import numpy as np
import pytest

import renomlike as rm


def message(run, **options):
    with pytest.raises(FloatingPointError) as caught, rm.debug_nan(**options):
        run()
    return str(caught.value)


def test_forward_names_the_op_the_layers_and_the_line(device):
    class Head(rm.Model):
        def forward(self, x):
            return rm.log(x - 2)

    text = message(lambda: rm.Sequential([Head()])(rm.Node([3.0, 1.0])))
    assert f"log in Sequential > Head at {__file__}:" in text
    assert "`return rm.log(x - 2)`) made NaN from finite values" in text


def test_backward_names_the_line_of_the_forward_call(device):
    def run():
        x = rm.Variable([0.0, 1.0])
        root = rm.sqrt(x)
        rm.sum(root * 0).grad()

    text = message(run)
    assert "the gradient of sqrt at" in text
    assert "`root = rm.sqrt(x)`" in text


def test_an_infinity_is_traced_to_its_source(device):
    def run():
        large = rm.exp(rm.Node([1000.0]))
        return (large + 1) * 0

    assert "holds infinity. The latest infinity came from exp at" in message(run)
    assert "exp at" in message(run, infinity=True).partition("made infinity")[0]


def test_nan_in_the_data_is_not_blamed_on_the_op(device):
    assert "was given NaN in its input 1 (2,)" in message(lambda: rm.relu(np.array([1, np.nan])))


def test_a_gradient_in_renoms_style_is_checked():
    class Broken(rm.UnaryOp):
        @classmethod
        def _oper_cpu(cls, arg):
            return rm.to_value(arg)

        def _backward_cpu(self, context, dy, **kwargs):
            self.attrs._arg._update_diff(context, dy * np.nan)

    assert f"gradient of Broken at {__file__}" in message(lambda: Broken(rm.Variable(1.0)).grad())


def test_a_healthy_step_is_unchanged(device):
    x = rm.Variable([[1.0, -2.0]])
    with rm.debug_nan():
        y = rm.sum(rm.exp(rm.relu(x) + np.array([0, -np.inf])))
        rm.relu(np.zeros((0, 2)))
        dx = y.grad().get(x)
    np.testing.assert_allclose(rm.to_value(dx), [[np.e, 0]], rtol=1e-6)
