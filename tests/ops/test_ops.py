"""Every row of the table of cases goes through every check here, on each device."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.core.interception import Interceptor, intercepting

from ..helpers import assert_close
from .cases import all_cases, as_tuple

CASES = all_cases()
STEP = 1e-6
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def noise(arrays, seed):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(np.shape(array)) for array in arrays]


def weighted(arrays, seed=1):
    """A random linear function of the arrays, which stands for a random ``dy``."""
    return sum(np.sum(a * w) for a, w in zip(arrays, noise(arrays, seed), strict=True))


def run(case, inputs, **how):
    """The op's outputs, and the gradient for each Variable among the inputs."""
    outputs = as_tuple(case.op(*inputs))
    grads = weighted(outputs).grad(**how)
    variables = [x for x in inputs if isinstance(x, rm.Variable)]
    return outputs, [grads.get(x, np.zeros(x.shape, x.dtype)) for x in variables]


def variables(arrays):
    return [rm.Variable(array) for array in arrays]


def on_cpu(case, arrays):
    with rm.cuda.disable_cuda(), rm.config.using(precision=np.float64):
        return run(case, variables(arrays))


def assert_same(actual, expected, tol):
    for a, b in zip([*actual[0], *actual[1]], [*expected[0], *expected[1]], strict=True):
        assert_close(a, b, tol)


def assert_slopes(function, arrays, gradients, tol):
    """Each gradient predicts the central difference along two random directions."""
    for seed in (2, 3):
        for i, direction in enumerate(noise(arrays, seed)):
            ends = [
                function([*arrays[:i], arrays[i] + step * direction, *arrays[i + 1 :]])
                for step in (STEP, -STEP)
            ]
            assert np.shape(gradients[i]) == arrays[i].shape
            slope = np.sum(rm.to_value(gradients[i]) * direction)
            assert_close(slope, (ends[0] - ends[1]) / (2 * STEP), tol)


@every_case
def test_matches_the_reference_and_finite_differences(case, device, float64):
    for arrays in case.inputs():
        outputs, gradients = run(case, variables(arrays))
        for output, expected in zip(outputs, as_tuple(case.ref(*arrays)), strict=True):
            assert isinstance(output, rm.Node)
            assert (output._device is not None) == (device == "gpu")
            assert_close(output, expected, 1e-10)
        assert_slopes(lambda xs: weighted(as_tuple(case.ref(*xs))), arrays, gradients, 1e-6)


@every_case
def test_second_derivative(case, device, float64):
    def gradient_of_square(inputs, **how):
        # Squaring makes dy depend on the inputs, so that linear ops are tested too.
        grads = weighted([y * y for y in as_tuple(case.op(*inputs))]).grad(**how)
        return weighted([grads.get(x, np.zeros(x.shape)) for x in inputs], seed=4)

    def plain(arrays):
        with rm.cuda.disable_cuda():
            return gradient_of_square(variables(arrays))

    for arrays in case.inputs():
        inputs = variables(arrays)
        if not case.twice:
            with pytest.raises(TypeError, match="create_graph"):
                gradient_of_square(inputs, create_graph=True)
            continue
        first = gradient_of_square(inputs, create_graph=True)
        assert_close(first, plain(arrays), 1e-9)
        grads = first.grad()
        assert_slopes(plain, arrays, [grads.get(x, np.zeros(x.shape)) for x in inputs], 1e-5)


@every_case
def test_float32(case, device):
    for arrays in case.inputs():
        outputs, gradients = run(case, variables(arrays))
        assert {array.dtype for array in (*outputs, *gradients)} == {np.dtype(np.float32)}
        assert_same((outputs, gradients), on_cpu(case, arrays), 1e-4)


@every_case
def test_strided_inputs(case, device, float64):
    for arrays in case.inputs():
        wide = variables([np.stack([array, array + 1], -1) for array in arrays])
        views = [x[..., 0] for x in (x * 1 for x in wide)]
        outputs = as_tuple(case.op(*views))
        grads = weighted(outputs).grad()
        gradients = [rm.to_value(grads.get(x, np.zeros(x.shape)))[..., 0] for x in wide]
        assert_same((outputs, gradients), on_cpu(case, arrays), 1e-10)


@every_case
def test_inputs_are_not_changed_and_later_changes_do_not_count(case, device, float64):
    """One input at a time is a Variable, and the others are plain arrays."""
    for arrays in case.inputs():
        expected_outputs, expected_gradients = on_cpu(case, arrays)
        for i, array in enumerate(arrays):
            inputs = [other.copy() for other in arrays]
            inputs[i] = x = rm.Variable(array)
            outputs = as_tuple(case.op(*inputs))
            tracked = [isinstance(output, rm.Node) for output in outputs]
            loss = weighted(outputs)
            for given, original in zip(inputs, arrays, strict=True):
                np.testing.assert_array_equal(rm.to_value(given), original)
                given.copy_from(original + 7) if given is x else given.fill(7)
            gradient = loss.grad().get(x, np.zeros(x.shape))
            assert_close(gradient, expected_gradients[i], 1e-10)
            for output, expected, is_node in zip(outputs, expected_outputs, tracked, strict=True):
                if is_node and output is not x:
                    assert_close(output, expected, 1e-10)


@pytest.mark.parametrize("case", [c for c in CASES if c.errors], ids=lambda case: case.name)
def test_errors(case, device):
    for call, error, pattern in case.errors:
        with pytest.raises(error, match=pattern):
            call()


@pytest.mark.gpu
@every_case
def test_without_cudnn_or_fusion(case, gpu):
    for arrays in case.inputs():
        for setting in ("use_cudnn", "fusion"):
            with rm.config.using(**{setting: False}):
                assert_same(run(case, variables(arrays)), on_cpu(case, arrays), 1e-4)


@pytest.mark.gpu
@every_case
def test_bfloat16(case, gpu):
    """16-bit activations go through, and weights still get float32 gradients."""
    *_, arrays = case.inputs()
    inputs = variables(arrays)
    with rm.autocast("bfloat16"):
        low = [x.astype("bfloat16") for x in inputs]
        outputs = as_tuple(case.op(*low))
    grads = weighted(outputs).grad()
    gradients = [grads.get(x, np.zeros(x.shape, np.float32)) for x in inputs]
    assert {gradient.dtype for gradient in gradients} == {np.dtype(np.float32)}
    rounded = [x.as_ndarray().astype(np.float64) for x in low]
    assert_same((outputs, gradients), on_cpu(case, rounded), 4e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [c for c in CASES if c.captures], ids=lambda case: case.name)
def test_captured(case, gpu):
    *_, arrays = case.inputs()
    inputs = variables([array * 0.9 for array in arrays])
    weights = [rm.constant(w) for w in noise(as_tuple(case.op(*variables(arrays))), 1)]

    @rm.capture
    def step():
        outputs = as_tuple(case.op(*inputs))
        grads = sum(np.sum(y * w) for y, w in zip(outputs, weights, strict=True)).grad()
        return outputs, [grads.get(x, None) for x in inputs]

    for _ in range(3):
        step()
    for x, array in zip(inputs, arrays, strict=True):  # A replay must follow the new values.
        x.copy_from(array)
    outputs, gradients = step()
    gradients = [
        np.zeros(x.shape) if g is None else g for x, g in zip(inputs, gradients, strict=True)
    ]
    assert step._captured.misses == 0
    assert_same((outputs, gradients), on_cpu(case, arrays), 1e-4)


def subclasses(cls):
    return {found for child in cls.__subclasses__() for found in {child, *subclasses(child)}}


def test_every_op_has_a_row(float64):
    class Seen(Interceptor, set):
        def forward(self, op, inputs, options, run):
            self.add(op)
            return run()

    seen = Seen()
    with intercepting(seen):
        for case in CASES:
            for arrays in case.inputs():
                run(case, variables(arrays), create_graph=case.twice)
    ours = {
        op
        for op in subclasses(rm.Op)
        if op.__module__.startswith("renomlike.") and not op._constant
    }
    bases = {base for op in ours for base in op.__bases__}
    assert sorted(op.__name__ for op in ours - bases - seen) == []
    assert len({case.name for case in CASES}) == len(CASES)
