"""ReNom's faults that span several parts of the library. The rest are tested beside their ops."""

import copy

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

randn = np.random.randn


def assert_exact(function, *variables):
    """Each gradient predicts the central difference along a random direction."""
    y = function()
    dy = np.random.standard_normal(y.shape)
    grads = y.grad(dy)
    for variable in variables:
        start, direction, ends = variable.as_ndarray(), randn(*variable.shape), []
        slope = np.sum(rm.to_value(grads.get(variable)) * direction)
        for step in (1e-6, -1e-6, 0):
            variable.copy_from(start + step * direction)
            ends.append(np.sum(function().as_ndarray() * dy))
        assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-6)


@pytest.mark.parametrize("how", ["deepcopy", "load"])
def test_a_decayed_weight_moves_also_after_a_copy_or_a_load(how, tmp_path):
    """F2."""
    layer, twin = (rm.Dense(1, input_size=(2,), weight_decay=0.5) for _ in range(2))
    if how == "load":
        layer.save(tmp_path / "layer.h5")
        twin = rm.Dense(1, weight_decay=0.5)
        twin.load(tmp_path / "layer.h5")
    else:
        twin = copy.deepcopy(layer)
    with twin.train():
        y = twin(np.zeros((1, 2)))
    y.grad().update(rm.Sgd(lr=1, momentum=0))
    assert_close(twin.params.w, layer.params.w.as_ndarray() / 2)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: rm.mean(x, axis=(0, 2)), [(2, 3, 4)]),
        (lambda x: rm.sum(x, axis=(2, 0)), [(3, 3, 3)]),
        (lambda x: rm.sum(x, axis=(-1, -2)), [(3, 3, 3)]),
        (lambda x, p: (x * x + 1) ** p, [(2, 3), (3,)]),
        (rm.dot, [(3,), (3, 3)]),
        (rm.dot, [(2, 3, 3), (3, 3)]),
        (rm.dot, [(3,), (3,)]),
    ],
)
def test_reductions_powers_and_products_have_exact_gradients(function, shapes, float64):
    """F3."""
    variables = [rm.Variable(randn(*shape)) for shape in shapes]
    assert_exact(lambda: function(*variables), *variables)


def test_abs_has_no_slope_at_zero(device):
    """F3."""
    x = rm.Variable([-2.0, 0.0, 3.0])
    assert_close(rm.sum(abs(x)).grad().get(x), [-1, 0, 1], 0)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (rm.LayerNormalize, (3, 4)),
        (lambda: rm.WeightNormalize(3), (2, 4)),
        (rm.L2Norm, (2, 3, 2, 2)),
    ],
)
def test_normalisations_have_exact_gradients_once_the_gains_differ(layer, shape, float64):
    """F4."""
    model, x = layer(), rm.Variable(randn(*shape))
    model(x)
    model.params = {name: rm.Variable(randn(*node.shape)) for name, node in model.params.items()}
    with model.train():
        assert_exact(lambda: model(x), x, *model.params.values())


def test_where_takes_a_node_on_either_side(device):
    """F9."""
    a, b = rm.Variable([1.0, 2.0]), rm.Variable([3.0, 4.0])
    y = rm.where(np.array([True, False]), a, b)
    grads = y.grad(np.array([5, 7]))
    for actual, expected in [(y, [1, 4]), (grads.get(a), [5, 0]), (grads.get(b), [0, 7])]:
        assert_close(actual, expected, 0)


def test_convnd_works_after_a_load(device, tmp_path):
    """F9."""
    saved, loaded, x = rm.ConvNd(padding=1), rm.ConvNd(padding=1), randn(2, 2, 5)
    y = saved(x)
    saved.save(tmp_path / "layer.h5")
    loaded.load(tmp_path / "layer.h5")
    assert_close(loaded(x), y)


def test_adamax_divides_by_the_largest_gradient(device):
    """F12: after gradients 4 and 1, m is 0.46 and u is 0.999 * 4."""
    w, optimizer = rm.Variable([0.0]), rm.Adamax(alpha=1)
    for gradient in (4, 1):
        rm.sum(w * gradient).grad().update(optimizer)
    assert_close(w, [-1 - 0.46 / 0.19 / 3.996])


def test_a_new_variable_never_inherits_optimizer_state(device):
    """F12: each Variable is dropped before the next is made, so Python reuses its id."""
    optimizer = rm.Sgd(lr=1, momentum=0.5, nesterov=False)
    for _ in range(20):
        w = rm.Variable([0.0])
        rm.sum(w).grad().update(optimizer)
        assert_close(w, [-1], 0)
        del w
