"""Slips in a user's `Op` give the right answer or a clear error."""

import numpy as np
import pytest

import renomlike as rm

from ..core.programs import Product
from ..helpers import assert_close


def op(forward, gradient=lambda dy, x, **options: dy, base=rm.Op):
    class Mine(base):
        @staticmethod
        def gradients(xp, dy, y, x, **options):
            return (lambda: gradient(dy, x, **options),)

    class Child(Mine):
        @classmethod
        def forward(cls, xp, x, **options):
            return forward(x, **options)

    return Child


SCALE = op(lambda x, k: x * float(k[0]), lambda dy, x, k: dy * float(k[0]))


def test_a_node_with_history_cannot_be_an_option(device):
    w = rm.Variable([3.0])
    for k in (w, [w * 1]):
        with pytest.raises(TypeError, match="Child: k= has history.*by position"):
            SCALE(2.0, k=k)
    assert_close(SCALE(w, k=rm.constant(w)).grad().get(w), [3])


def test_an_option_keeps_its_values_until_backward(device):
    w, k = rm.Variable([1.0]), np.array([2.0])
    y = SCALE(w, k=k)
    k[0] = 5
    assert_close(y.grad().get(w), [2])


@pytest.mark.parametrize(
    ("forward", "base"),
    [(lambda x: x, rm.Op), (lambda x: x[::-1], rm.Op), (lambda x: x, rm.Pointwise)],
)
def test_a_result_that_is_its_input_does_not_follow_the_weight(device, forward, base):
    w, same = rm.Variable(np.ones(300)), op(forward, base=base)
    results = [same(w), same(w)]
    rm.sum(w).grad().update()
    for y in results:
        assert_close(y, np.ones(300))


def doubled_in_place(array, *ignored):
    array *= 2
    return array


def test_writing_to_an_argument_is_an_error_that_changes_nothing(device):
    w = rm.Variable([1.0, 1.0])
    writes_x, writes_dy = op(doubled_in_place), op(lambda x: x * 2, doubled_in_place)
    for _ in range(2):
        with pytest.raises(ValueError, match="Child: forward writes to one of its arguments"):
            writes_x(w)
        with pytest.raises(ValueError, match="Mine: gradients writes to one of its arguments"):
            writes_dy(w).grad(np.ones(2))
    assert_close(w * 1, [1, 1])


def test_a_stand_in_for_an_overwritten_leaf_is_not_taken_for_a_vertex_that_is_gone(device):
    x, w = rm.Variable([2.0]), rm.Variable([3.0])
    y = Product(x, w)
    for _ in range(50):
        y = y + 0
    w.copy_from([7.0])
    grads = y.grad()
    assert (grads.get(x), grads.get(w)) == (3, 2)


@pytest.mark.gpu
def test_a_users_gpu_hook_also_runs_on_complex_numbers(gpu):
    class Double(rm.Op):
        allows_complex = True

        @classmethod
        def _oper_gpu(cls, x):
            return 2 * x

        @staticmethod
        def gradients(xp, dy, y, x):
            return (lambda: 2 * dy,)

    z = rm.Variable([1j])
    assert_close(Double(z).imag, [2])
    assert_close(Double(z).real.grad().get(z).real, [2])
