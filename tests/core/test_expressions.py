"""Random expression graphs, with shared inputs, broadcasting, views and empty axes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import renomlike as rm

from ..helpers import assert_close


def axis(x, k):
    return k % x.ndim


# Each takes two earlier values and a number. They are smooth and keep values of modest size.
STEPS = {
    "add": lambda a, b, k: a + b,
    "subtract": lambda a, b, k: a - 0.5 * b,
    "multiply": lambda a, b, k: np.tanh(a) * b,
    "divide": lambda a, b, k: a / (1 + b**2),
    "logaddexp": lambda a, b, k: np.logaddexp(a, b),
    "where": lambda a, b, k: np.where(np.arange(a.size).reshape(a.shape) % 2 == 0, a, b),
    "sin": lambda a, b, k: np.sin(a),
    "transpose": lambda a, b, k: a.T,
    "ravel": lambda a, b, k: a.ravel(),
    "new_axis": lambda a, b, k: np.expand_dims(a, k % (a.ndim + 1)),
    "broadcast": lambda a, b, k: np.broadcast_to(a, (k % 3, *a.shape)),
    "slice": lambda a, b, k: a[..., k % 2 :: (2, -1, 1)[k % 3]],
    "pick": lambda a, b, k: a[[0, -1, 0]],
    "set": lambda a, b, k: rm.index_set(a, -1, np.sum(b)),
    "sum": lambda a, b, k: a.sum(axis(a, k), keepdims=k > 2),
    "cumsum": lambda a, b, k: a.cumsum(axis(a, k)),
    "prod": lambda a, b, k: np.cos(a).prod(axis(a, k)),
    "concatenate": lambda a, b, k: np.concatenate([a, a * b], axis(a, k)),
    "pad": lambda a, b, k: np.pad(a, (k % 2, 1)),
    "matmul": lambda a, b, k: np.sin(a @ b.T),
}
MISFITS = (ValueError, IndexError, ZeroDivisionError)


@st.composite
def programs(draw):
    count = draw(st.integers(1, 3))
    shapes = hnp.mutually_broadcastable_shapes(num_shapes=count, min_dims=1, max_dims=3, max_side=3)
    shapes = list(draw(shapes).input_shapes)
    if draw(st.integers(0, 4)) == 4:
        shapes.append((0, 1, 1, 1)[: draw(st.integers(1, 4))])
    number = st.integers(0, 5)
    step = st.tuples(st.sampled_from(sorted(STEPS)), number, number, number)
    return shapes, draw(st.lists(step, min_size=3, max_size=10))


def run(steps, inputs):
    """A scalar that depends on every value. Steps whose shapes do not fit are left out."""
    values = list(inputs)
    for name, first, second, k in steps:
        a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
        try:
            shape = np.shape(STEPS[name](np.zeros(a.shape), np.zeros(b.shape), k))
        except MISFITS:
            continue
        if np.prod(shape) < 200 and len(shape) < 6:
            values.append(STEPS[name](a, b, k))
            assert values[-1].shape == shape
    return sum(np.sum(v * np.cos(np.arange(v.size)).reshape(v.shape)) for v in values)


def check(shapes, steps):
    rng = np.random.default_rng(0)
    arrays, directions = ([rng.standard_normal(shape) for shape in shapes] for _ in range(2))

    def slope(inputs, **how):
        grads = run(steps, inputs).grad(**how)
        return sum(np.sum(grads.get(x) * d) for x, d in zip(inputs, directions, strict=True))

    def difference(function):
        with rm.cuda.disable_cuda():
            ends = [
                float(function([a + h * d for a, d in zip(arrays, directions, strict=True)]))
                for h in (1e-6, -1e-6)
            ]
        return (ends[0] - ends[1]) / 2e-6

    inputs = [rm.Variable(array) for array in arrays]
    expected = difference(lambda moved: run(steps, moved))
    assert_close(slope(inputs), expected, 1e-6)
    first = slope(inputs, create_graph=True)
    assert_close(first, expected, 1e-6)
    grads = first.grad() if isinstance(first, rm.Node) else rm.Grads()
    second = sum(np.sum(grads.get(x, 0) * d) for x, d in zip(inputs, directions, strict=True))
    assert_close(second, difference(lambda moved: slope(list(map(rm.Variable, moved)))), 1e-6)


@settings(max_examples=150)
@given(programs())
def test_gradients_agree_with_finite_differences(float64, program):
    check(*program)


@pytest.mark.gpu
@settings(max_examples=4)
@given(programs())
def test_gradients_agree_with_finite_differences_on_the_gpu(gpu, float64, program):
    check(*program)
