"""NumPy's functions at their kinks, ties, zeros and infinities."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.ops.math import kinks

from ..helpers import assert_close


def gradients(function, *values):
    inputs = [rm.Variable(value) for value in values]
    grads = np.sum(function(*inputs)).grad()
    return [grads.get(x) for x in inputs]


KINKS = {
    "power": (np.power, [[0, 3], [2, 2]], [[0, 6], [0, 9.88751]]),
    "power_of_zero": (np.power, [[0, 0], [0, 1]], [[0, 1], [0, 0]]),
    "power_zero": (lambda x: x**0 + x**4, [[0, -2]], [[0, -32]]),
    "power_broadcast": (np.power, [[1, 2], [3]], [[3, 12], [8 * np.log(2)]]),
    "abs": (abs, [[0, -2]], [[0, -1]]),
    "maximum": (np.maximum, [[1, 2], [1, 3]], [[0.5, 0], [0.5, 1]]),
    "fmin": (np.fmin, [[np.nan, 2], [1, np.nan]], [[0, 1], [1, 0]]),
    "clip": (lambda x: x.clip(0, 1), [[-1, 0, 1, 2]], [[0, 1, 1, 0]]),
    "amax": (lambda x: rm.amax(x, 1), [[[3, 3, 1], [0, 2, 2]]], [[[1, 0, 0], [0, 1, 0]]]),
    "amin_nan": (rm.amin, [[1, np.nan, 0, np.nan]], [[0, 1, 0, 0]]),
    "sort": (lambda x: np.sort(x) * [1, 2, 3, 4], [[5, np.nan, 5, 0]], [[2, 4, 3, 1]]),
    "prod": (lambda x: x.prod(1), [[[2, 0, 3], [0, 0, 3]]], [[[0, 6, 0], [0, 0, 0]]]),
    "cumprod": (np.cumprod, [[2, 0, 3]], [[1, 8, 0]]),
    "norms": (lambda x: np.linalg.norm(x) + np.linalg.norm(x, 3) + x.std(), [[0, 0]], [[0, 0]]),
    "origin": (lambda a, b: np.hypot(a, b) + np.arctan2(a, b), [0, 0], [0, 0]),
    "logaddexp": (
        np.logaddexp,
        [[-np.inf, 1e9, 0], [-np.inf, 1e9, -np.inf]],
        [[0.5, 0.5, 1], [0.5, 0.5, 0]],
    ),
    "sinc": (np.sinc, [[0, 1]], [[0, -1]]),
    "axis_tuples": (
        lambda x: rm.mean(x, (1, 0)) + rm.sum(x, (-1, 0)),
        [np.eye(2)],
        [np.full((2, 2), 1.25)],
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", KINKS)
def test_gradient_at_the_edge(name, device):
    """Among them F3: abs at 0, a broadcast exponent, and tuples of axes."""
    function, values, expected = KINKS[name]
    for actual, wanted in zip(gradients(function, *values), expected, strict=True):
        assert actual.dtype == np.float32
        assert_close(actual, wanted)


def test_special_values_are_numpys(device):
    a = np.array([-7.5, -0.0, 0, 2.5, np.inf, -np.inf, np.nan, 6], np.float32)
    b = np.array([2, -3, np.nan, -2, 1, -np.inf, 1, -0.0], np.float32)
    binary = (np.remainder, np.fmod, np.logaddexp, np.copysign, np.heaviside, np.maximum, np.fmax)
    with np.errstate(all="ignore"):
        for function in binary:
            actual = function(rm.Node(a), rm.Node(b)).as_ndarray()
            np.testing.assert_allclose(actual, function(a, b), 1e-6, err_msg=function.__name__)
        for function in (np.nan_to_num, np.sort, np.median, np.max, np.nanmin, np.rint):
            np.testing.assert_array_equal(function(rm.Node(a)).as_ndarray(), function(a))


@pytest.mark.parametrize("shape", [(1, 9001, 1), (3, 70, 37), (2, 1, 3)])
def test_long_and_wide_axes(shape, device):
    values = np.random.randint(-50, 50, shape).astype(np.float32)
    x = rm.Variable(values)
    for function in (np.sort, np.cumsum, np.max, np.min):
        assert_close(function(x, 1), function(values, 1), 0)
    first = np.arange(shape[1])[:, None] == values.argmax(1, keepdims=True)
    assert_close(np.sum(x.max(1)).grad().get(x), first * 1.0, 0)


def test_second_derivative_of_a_product_at_zero(device):
    x = rm.Variable([2.0, 0.0, 3.0])
    assert_close(np.prod(x).grad(create_graph=True).get(x)[0].grad().get(x), [0, 3, 0])


def test_a_singular_matrix_has_a_determinant(device):
    assert float(np.linalg.det(rm.Variable(np.ones((2, 2))))) == 0


@pytest.mark.gpu
def test_comparisons_stay_on_the_device_in_a_captured_step(gpu):
    def function(x):
        inside = (x > -1) & ~(x >= 1)
        return rm.index_set(np.where(inside, x, 2 * x), x == 0, 7) + np.mean(inside)

    step = rm.capture(function)
    for seed in range(5):
        x = np.random.default_rng(seed).integers(-4, 4, 8) / 2
        assert_close(step(x), function(x))


def test_16_bit_sums_add_in_32(device):
    x = rm.Variable(np.full(3000, 100))
    low = x.astype("float16")
    assert (float(rm.mean(low)), float(low.cumsum()[-1])) == (100, 300_000)
    assert_close(rm.sum(low).grad().get(x), np.ones(3000), 0)


SQUARES = {
    "abs": (lambda x: abs(x) ** 2, lambda x: x * x),
    "complex": (lambda x: np.square(abs(x + 2j * x[0])), lambda x: x * x + 4 * x[0] * x[0]),
    "hypot": (lambda x: np.hypot(x, x[0]) ** 2, lambda x: x * x + x[0] * x[0]),
    "norm": (lambda x: np.linalg.norm(x, axis=1) ** 2, lambda x: np.sum(x * x, 1)),
    "std": (lambda x: x.std(1) ** 2, lambda x: x.var(1)),
    "scaled": (lambda x: (np.linalg.norm(x[0]) / 2) ** 2, lambda x: x[0] @ x[0] / 4),
    "spread": (lambda x: (-abs(x[0]) / [[2], [3]]) ** 2, lambda x: (x[0] / [[2], [3]]) ** 2),
    "product": (lambda x: [[2], [3]] * (d := x.std(1)) * d, lambda x: [[2], [3]] * x.var(1)),
    "fourth": (lambda x: ((d := abs(x)) * d) ** 2 + d * d * d * d, lambda x: 2 * x**4),
    "huber": (lambda x: np.minimum(abs(x), 0.3) ** 2, lambda x: np.minimum(x * x, 0.09)),
    "twice": (lambda x: x.std(1) * x.std(1) + abs(x) * abs(x), lambda x: x.var(1) + x * x),
    "chosen": (
        lambda x: np.where([True, False], d := abs(x), 2 * d) ** 2,
        lambda x: (x * [1, 2]) ** 2,
    ),
    "tied": (lambda x: np.maximum(d := abs(x), 0) * np.maximum(d, 2 * d), lambda x: 2 * x * x),
    "clipped": (lambda x: np.clip(abs(x) * [-1, 1], 0, 1) ** 2, lambda x: (x * [0, 1]) ** 2),
    "reshaped": (
        lambda x: ((abs(x[0]) * [[1], [2]]).reshape(4, 1) / [1, 2]) ** 2,
        lambda x: ((x[0] * [[1], [2]]).reshape(4, 1) / [1, 2]) ** 2,
    ),
}


@pytest.mark.parametrize("name", SQUARES)
def test_the_square_of_a_length_is_smooth_at_0(name, device):
    x, direction = np.array([[0.0, 0.0], [0.0, 0.5]]), np.random.randn(2, 2)

    def derivatives(square):
        def f(x):
            return np.sum(np.exp(square(x) + x.sum()))

        def along(t):
            return f(x + t * direction)

        fourth = rm.grad(rm.grad(rm.grad(rm.grad(along))))(0.0)
        return np.append(rm.vmap(rm.hessian(f))(np.stack([x, -x])), fourth)

    assert_close(*map(derivatives, SQUARES[name]), 1e-10)


# Each is given a function that computes the length, and has this second derivative in it at 0.
KERNELS = {
    "gauss": (lambda r: np.exp(-(r() ** 2)), -2),
    "periodic": (lambda r: np.exp(-2 * np.sin(3 * r()) ** 2), -36),
    "cos": (lambda r: np.cos(r()), -1),
    "matern_3": (lambda r: (1 + 3**0.5 * r()) * np.exp(-(3**0.5) * r()), -3),
    "matern_5": (lambda r: (1 + (s := 5**0.5 * r()) + s**2 / 3) / np.exp(s), -5 / 3),
    "wendland": (lambda r: np.maximum(1 - (d := r()), 0) ** 4 * (4 * d + 1), -20),
    "log_cosh": (lambda r: r() + np.log1p(np.exp(-2 * r())), 1),
    "multiquadric": (lambda r: np.hypot(r(), 2), 0.5),
    "twice": (lambda r: r() * r(), 2),
    "moved": (lambda r: np.sum(np.tanh((r() * np.array([1, 2]))[None].T[[1, 1]]) ** 2), 16),
    "cast": (lambda r: np.sum(np.broadcast_to(r().astype(np.float32), 3) ** 2), 6),
    "flat": (lambda r: r() ** 2.1 + r() ** 3, 0),
    "complex": (lambda r: ((r() * (1 + 2j)) ** 2).real, -6),
    "wave": (lambda r: np.exp(1j * r()).conj().real, -1),
    "length": (lambda r: abs(r() * (1 + 2j)) ** 2, 10),
    "joined": (lambda r: np.sum(np.stack([r(), np.sin(r())]) ** 2), 4),
    "padded": (lambda r: np.sum(np.cos(np.pad(r()[None], 1, constant_values=2))), -1),
    "summed": (lambda r: np.sum(np.concatenate([r()[None], r() * [2, 3]])) ** 2, 72),
    "product": (lambda r: (1 + [1, 2] @ (r() * [3, -2])) * np.exp(r()), -1),
    "inner": (lambda r: (r() * [1, 2]) @ (r() * [3, 4]), 22),
    "nearest": (lambda r: np.sort(r() * [3, 1, 2])[:2].sum() ** 2, 18),
    "farthest": (lambda r: np.max(r() * [1, 3, 2]) ** 2, 18),
    "softmax": (lambda r: rm.logsumexp(r() * [1, -1]), 1),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_curves_at_no_distance_by_its_scale(name, device):
    (kernel, curvature), centre = KERNELS[name], np.array([1.0, -2.0])

    def f(x, scale=2.0):
        return kernel(lambda: np.linalg.norm((x - centre) / scale))

    assert_close(rm.hessian(f)(centre), curvature / 4 * np.eye(2), 1e-12)
    assert_close(rm.jvp(rm.grad(f), (centre,), (centre,))[1], curvature / 4 * centre, 1e-12)
    if curvature:  # Else the third derivative in the length is infinite.
        slope = rm.grad(lambda scale: np.trace(rm.hessian(f)(centre, scale)))(2.0)
        assert_close(slope, -curvature / 2, 1e-12)


TURN = np.array([[0.6, 0.8], [-0.8, 0.6]])


@pytest.mark.parametrize(
    "f, diagonal",
    [
        (lambda r: r @ r, 2),
        (lambda r: np.sum((TURN @ r) ** 2), 2),
        (lambda r: np.sum(np.mean([1, 3] * r[:, None], 1) ** 2), 8),
        # These have no second derivative, and the sum adds nothing.
        (lambda r: (TURN[0] @ r) ** 2, 0),
        (lambda r: np.log(1 + r.sum()) + np.cos(r).sum(), -1),
    ],
)
def test_a_sum_of_several_lengths_curves_if_it_is_smooth(f, diagonal, device):
    twice = rm.jacobian(rm.jacobian(lambda x: f(abs(x)) * [1, 2]))(np.zeros(2))
    assert_close(twice, diagonal * np.eye(2) * [[[1]], [[2]]], 1e-12)


@pytest.mark.parametrize("then", [np.log, lambda y: (TURN @ y) ** 2])
@pytest.mark.parametrize(
    "ramp",
    [lambda z: np.maximum(z, 0), lambda z: z - np.minimum(0, z), lambda z: z + np.fmax(-z, 0)],
)
def test_softplus_by_abs_is_smooth(ramp, then, device):
    def hessian(softplus):
        return rm.hessian(lambda z: np.sum(then(softplus(z))))(np.array([0.0, 1.0]))

    by_abs = hessian(lambda z: ramp(z) + np.log1p(np.exp(-abs(z))))
    assert_close(by_abs, hessian(lambda z: np.log1p(np.exp(z))), 1e-12)


def test_a_force_is_followed_to_a_kink_only_if_the_weights_move_the_length(device, monkeypatch):
    def slope_of_force(energy):
        return rm.grad(lambda w: rm.grad(energy)(0.0, w))(0.0)

    assert_close(slope_of_force(lambda x, w: np.cos(abs(x - w))), 1)
    monkeypatch.setattr(kinks, "_Step", None)
    assert_close(slope_of_force(lambda x, w: w * (np.cos(abs(x)) + x)), 1)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: rm.recompute(lambda x: np.linalg.norm(x) ** 2, x),
        lambda x: rm.recompute(np.square, np.linalg.norm(x)),
        lambda x: rm.recompute(np.sum, abs(x) ** 2),
        lambda x: rm.recompute(lambda r: r @ r / 2, r := abs(x)) + np.sum(r * r) / 2,
        lambda x: sum(rm.recompute(lambda a: abs(a) ** 2, a) for a in x),
    ],
)
def test_a_kink_is_found_in_and_before_a_recomputed_block(f, device):
    assert_close(rm.hessian(f)(np.zeros(2)), 2 * np.eye(2), 1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("gap", [lambda r: r * np.array([0, 1]), lambda r: np.maximum(r - 1, 0)])
def test_a_power_of_0_that_stays_0_adds_no_curvature(gap, dtype, device):
    x = np.array([0, 5], dtype)
    hessian = rm.hessian(lambda x: np.sum(gap(abs(x)) ** 2.5))
    assert_close(hessian(x), np.diag(3.75 * gap(x) ** 0.5))


def test_the_logistic_loss_curves_at_0(device):
    hessian = rm.hessian(lambda z: np.sum(np.maximum(z, 0) + np.log1p(np.exp(-abs(z)))))
    assert_close(hessian(np.array([0, np.log(3)])), np.diag([1 / 4, 3 / 16]), 1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("potential", [lambda r: np.exp(-r), lambda r: 1 / (r + 1e-15), np.log1p])
def test_a_diagonal_of_distances_adds_no_curvature(potential, device):
    x, (i, j) = np.random.randn(3, 2).astype(np.float32), np.triu_indices(3, 1)
    whole = rm.hessian(lambda x: np.sum(potential(np.linalg.norm(x[:, None] - x, axis=2))))
    pairs = rm.hessian(lambda x: np.sum(potential(np.linalg.norm(x[i] - x[j], axis=1))))
    assert_close(whole(x), 2 * pairs(x))


def test_zeros_keep_their_sign_at_index_arrays(device):
    x, values = np.float32([[-0.0, 1, 2, 3]] * 2), np.float32([5, 0.0, -0.0])
    for ids in [2, 1, 2], []:
        y = rm.index_set(x, np.s_[:, ids], values[: len(ids)])
        expected = x.copy()
        expected[:, ids] = values[: len(ids)]
        assert y.as_ndarray().tobytes() == expected.tobytes()


def test_an_infinite_imaginary_part_leaves_the_real_one_alone(device):
    pairs = np.float32([1.2, np.inf, -0.0, -np.inf, 2, np.nan])
    z = rm.Variable(pairs).view(np.complex64)
    np.testing.assert_array_equal(z.as_ndarray().view("f"), pairs)
    np.testing.assert_array_equal(np.rint(z).as_ndarray().view("f"), np.rint(pairs))


def test_a_square_curves_in_the_length_itself_too(device):
    length = abs(rm.Variable([0.0, 1.0]))
    slope = np.sum(length**2).grad(create_graph=True).get(length)
    assert_close(np.sum(slope).grad().get(length), [2, 2])


def test_flat_functions_and_conditions_give_zeros_to_a_recorded_pass(device):
    def f(x):
        return np.sum(np.where(x - 1, x**3, 0) + x * np.floor(x))

    x = np.array([0.5, 1.5, 2.5])
    assert_close(rm.hessian(f)(x), np.diag(6 * x))
    assert_close(rm.jacobian(np.round)(x + 0.1), np.zeros((3, 3)))


@pytest.mark.parametrize("dtype", [np.complex128, np.float64, np.ndarray])
def test_a_view_that_pairs_no_floats_is_refused(dtype):
    with pytest.raises(TypeError, match=r"Node\.view cannot be differentiated"):
        rm.Variable(np.ones(4)).astype(np.float32).view(dtype)


@pytest.mark.gpu
def test_a_captured_hessian_finds_a_kink_that_its_recording_did_not_have(gpu):
    step = rm.capture(rm.hessian(lambda x: np.sum(np.cos(abs(x)) + (TURN @ abs(x)) ** 2)))
    for x in np.float32([[1, 2], [2, 1], [0, -1]]):
        assert_close(step(x), np.diag(2 - np.cos(x)))


@pytest.mark.parametrize("mode, ids", [(None, [-1]), (0, [4]), (1, [4.0]), (2, [-1])])
def test_take_knows_numpys_other_names_for_its_modes(mode, ids):
    x = np.arange(3.0)
    assert_close(np.take(rm.Variable(x), ids, mode=mode), np.take(x, ids, mode=mode))
