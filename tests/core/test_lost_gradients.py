"""Whatever loses a gradient where the library can see it is loud, and sound programs are quiet."""

import operator
import pickle

import numpy as np
import pytest

import renomlike as rm
from renomlike.compat.in_place import rebind
from renomlike.core import dispatch

from ..helpers import assert_close


class Twice(rm.UnaryOp):
    @classmethod
    def _oper_cpu(cls, arg):
        return 2 * rm.to_value(arg)

    def _backward_cpu(self, context, dy, **kwargs):
        self.attrs._arg._update_diff(context, 2 * dy)


# ---- Freed graphs ----


@pytest.mark.parametrize("use", [lambda y: y[1], lambda y: np.exp(y * 0 + 1).sum(), np.sum])
def test_reusing_a_freed_node(device, loud, use):
    x = rm.Variable([1.0, 2.0])
    y = x**2
    (y[0] + x[0]).grad()
    with loud("detach_graph=False"):
        (use(y) + x[1]).grad()
    with loud("detach_graph=False"):
        use(y).grad()


def test_reusing_a_freed_node_through_a_users_op(loud):
    x = rm.Variable(1.0)
    y = x * 2
    y.grad()
    with loud("detach_graph=False"):
        (Twice(y) + x).grad()


def test_keeping_the_graph_gives_the_whole_gradient(device):
    x = rm.Variable([1.0, 2.0])
    y = x**2
    assert_close((y[0] + x[0]).grad(detach_graph=False).get(x), [3, 0])
    assert_close((y[1] + x[1]).grad().get(x), [0, 5])


def test_a_generator_whose_output_the_critic_freed(device, loud):
    generator, critic = rm.Dense(3), rm.Dense(1)
    with generator.train(), critic.train():
        fake = generator(np.ones((4, 2)))
        rm.mean(critic(fake)).grad()
        loss = -rm.mean(critic(fake))
    with loud("detach_graph=False"):
        loss.grad()


def test_a_freed_node_is_remembered_through_a_model_that_records_nothing(device, loud):
    x, layer = rm.Variable([[1.0]]), rm.Dense(1)
    y = x * 2
    y.grad()
    with loud("detach_graph=False"):
        (layer(y) + x).grad()


def without_recording(y):
    with rm.no_grad():
        return y * 1


def detached(y):
    z = y * 1
    z.detach_graph()
    return z


@pytest.mark.parametrize(
    "leave",
    [rm.constant, rm.Node, rm.Variable, rm.Node.copy, rm.to_value, without_recording, detached],
)
def test_leaving_a_freed_graph_on_purpose_is_quiet(device, leave):
    x = rm.Variable([3.0])
    y = x * x
    y.grad()
    assert float(y * 2) == 18
    assert_close((leave(y) * x).grad().get(x), [9])


def test_a_freed_graph_that_is_older_than_the_targets_is_quiet(loud):
    w = rm.Variable(3.0)
    y = w * w
    y.grad()
    x = rm.Variable(1.0)
    assert ((y + 1) * x).grad(wrt=x).get(x) == 10
    with loud("detach_graph=False"):
        ((y + 1) * w).grad(wrt=w)


@pytest.mark.parametrize("cell", [rm.Rnn, rm.Lstm, rm.PeepholeLstm, rm.Gru])
def test_a_cells_carried_state_is_quiet(device, cell):
    layer = cell(3)
    for _ in range(3):
        with layer.train():
            loss = sum(rm.sum(layer(np.ones((2, 2)))) for _ in range(2))
        assert np.any(loss.grad().get(layer.params.w))
        layer(np.ones((2, 2)))


def test_a_sequence_layers_carried_state_is_quiet(device):
    layer, state = rm.SequenceLstm(3), None
    for _ in range(3):
        with layer.train():
            y, state = layer(np.ones((2, 4, 2)), state)
        assert np.any(rm.sum(y).grad().get(layer.params.w0))


# ---- Assigning and wrapping ----


def unlocked(node):
    node.setflags(write=True)
    return node


@pytest.mark.parametrize(
    "make",
    [
        *(np.zeros_like, np.ones_like, np.empty_like),
        lambda x: np.full_like(x, 2),
        lambda x: np.zeros_like(x, shape=(2, 2))[1],
        lambda x: unlocked(rm.Node([0, 0])),
        lambda x: unlocked(rm.Variable([0, 0])),
    ],
)
def test_assigning_a_node_with_history(device, loud, make):
    x = rm.Variable([1.0, 2.0])
    d = make(x)
    for index, value in (0, x[1]), (..., x * 2), (slice(2), [x[0], 1]):
        with loud("index_set"):
            d[index] = value
    d[:] = rm.constant(x * 3)
    with rm.no_grad():
        d[0] = x[1]
    assert_close(d.as_ndarray(), [2, 6])


def test_changing_a_variable_by_its_own_values_is_quiet(device):
    w = unlocked(rm.Variable([1.0, 2.0]))
    w[0] += 1
    w[...] = np.clip(w * 2, 0, 3)
    assert_close(w, [3, 3])


def test_an_array_like_a_node_is_plain_but_has_renoms_methods(device, loud):
    x = rm.Variable([1.0, 2.0])
    d = np.ones_like(x * 2)
    d += 1
    assert d.to_cpu() is d.to_gpu() is d and repr(d) == repr(np.float32([2, 2]))
    assert {type(each) for each in (d + 1, d.as_ndarray(), pickle.loads(pickle.dumps(d)))} == {
        np.ndarray
    }
    assert type(d.sum()) is type(d[0]) is type(d.mean()) is type(d @ d) is np.float32
    assert_close(d.dot(x).grad().get(x), [2, 2])
    assert_close(np.concatenate([d, x]).grad(1).get(x), [1, 1])
    with loud("index_set"):
        d.fill(x[0])
    with loud("index_set"):
        d.put(0, x[0])


def test_wrapping_values_with_history(device, loud):
    x = rm.Variable([1.0, 2.0])
    for wrap, value in (rm.Node, [x[0], x[1]]), (rm.Variable, [[x[0], 1]]), (rm.Node, x * 2):
        with loud("np.stack"):
            wrap(value)
    assert_close(rm.Variable(x * 2), rm.constant([x[0] * 2, x[1] * 2]))


@pytest.mark.parametrize("wrap", [rm.Node, rm.Variable, rm.constant])
def test_an_integer_that_changes(loud, wrap):
    for value in [16777217], -16777217, np.array([2**64 - 1], np.uint64):
        with loud("cannot hold these integers"):
            wrap(value)
    assert wrap([16777216, 1 << 40]).tolist() == [16777216, 1 << 40]
    with rm.config.using(precision=np.float64):
        assert wrap(16777217) == 16777217


# ---- Options ----

V, M = np.array([0.3, -1.2, 2.0, 0.7]), np.eye(4) - 0.3
IMAGES = np.arange(32.0).reshape(1, 2, 4, 4) / 10
OPTIONS = {
    "ceiling": lambda t: rm.clipped_relu(V, t),
    "slope": lambda t: rm.leaky_relu(V, t),
    "alpha": lambda t: rm.Elu(t)(V),
    "beta": lambda t: rm.swish(V, t),
    "delta": lambda t: rm.smoothed_l1(M, 0 * M, t),
    "label_smoothing": lambda t: rm.smce(M, [0, 1, 2, 3], label_smoothing=t),
    "clip": lambda t: rm.clipped_mean_squared_error(M, 0 * M, clip=(-t, t)),
    "epsilon": lambda t: rm.layer_norm(M, epsilon=t),
    "k": lambda t: rm.lrn(IMAGES, 3, t),
    "ratio": lambda t: rm.dropout(V, t),
    "scale": lambda t: rm.attention(IMAGES, IMAGES, IMAGES, scale=t),
    "bounds": lambda t: np.clip(V, -t, t),
    "constant_values": lambda t: np.pad(rm.Node(V), 1, constant_values=t),
    "initial": lambda t: np.sum(rm.Node(V), initial=t),
    "ddof": lambda t: np.var(rm.Node(V), ddof=t),
    "mean": lambda t: np.std(rm.Node(V), mean=t),
    "aweights": lambda t: np.cov(M, aweights=t + abs(V)),
    "dx": lambda t: np.trapezoid(rm.Node(V), dx=t),
    "spacing": lambda t: np.gradient(V, t),
    "prepend": lambda t: np.diff(V, prepend=t),
    "left": lambda t: np.interp(rm.Node(V), [0, 1], [0, 1], left=t),
    "period": lambda t: np.interp(rm.Node(V + 0.03), [0, 0.2], [0, 1], period=t),
    "nan": lambda t: np.nan_to_num(rm.Node([np.nan, 1]), nan=t),
    "q": lambda t: np.quantile(V, t),
    "ord": lambda t: np.linalg.norm(rm.Node(V), t + 1),
    "base": lambda t: np.logspace(0, 1, 3, base=t),
    "fill_value": lambda t: np.full_like(rm.Node(V), t),
    "default": lambda t: np.select([V > 0], [rm.Node(V)], t),
    "weights": lambda t: np.histogram(V, 2, weights=t * V)[0],
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_with_history_is_differentiated_or_refused(device, float64, name):
    def total(t):
        y = OPTIONS[name](t)
        return np.sum(y * np.cos(np.arange(y.size)).reshape(y.shape)) + 0 * t

    t = rm.Variable(0.4)
    try:
        found = total(t * 1).grad().get(t)
    except (TypeError, ValueError, rm.GradientWarning) as error:
        assert name in str(error) or "history" in str(error)
    else:
        assert_close(found, (total(0.4 + 1e-6) - total(0.4 - 1e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize(
    "product",
    [np.matmul, np.dot, np.convolve, np.outer, np.inner, np.kron, np.vdot, np.multiply, np.append],
)
@pytest.mark.parametrize("swap", [False, True])
def test_a_plain_operand_is_not_rounded_to_the_default_precision(device, product, swap):
    with rm.config.using(precision=np.float64):
        x = rm.Variable([1.0])
    for plain in np.array([0.1]), [0.1]:
        y = product(plain, x) if swap else product(x, plain)
        assert y.dtype == np.float64 and 0.1 in y


@pytest.mark.parametrize(
    "call",
    [
        lambda w, plain: np.interp(w, plain[0, :, 0], plain[1, :, 0]),
        lambda w, plain: np.quantile(plain, w.ravel()),
        lambda w, plain: np.copysign(plain, w),
        lambda w, plain: rm.smce(plain[:1], w, label_smoothing=0.1),
        lambda w, plain: rm.smce(w, plain[:1], label_smoothing=0.1),
        lambda w, plain: rm.group_normalize(plain, w, None, 1),
        lambda w, plain: rm.l2_norm(plain, w),
    ],
)
def test_nor_is_one_that_goes_through_an_op_of_its_own_first(call):
    plain = np.linspace(0.1, 0.9, 6).reshape(2, 3, 1) ** 2
    with rm.config.using(precision=np.float64):
        w = rm.Variable([[[0.1], [0.2], [0.7]]])
        expected = call(w, plain)
    assert_close(call(w, plain), expected, 1e-14)


def test_a_softmax_over_one_class_before_cross_entropy(loud):
    with loud("one class"):
        rm.cross_entropy(rm.softmax(rm.Variable([[1.0], [2.0]])), np.array([[0.0], [1.0]]))


def test_a_frame_of_mixed_columns_is_taken_or_its_text_is_named():
    frame = pytest.importorskip("pandas").DataFrame({"size": [1.5], "city": ["Oslo"]})
    with pytest.raises(TypeError, match=r"columns \['city'\]"):
        rm.Dense(1)(frame)
    assert_close(rm.relu(frame.assign(city=True)), [[1.5, 1]])


# ---- Operators whose left side is not ours ----


def test_a_pandas_operand_on_the_left(device):
    pd = pytest.importorskip("pandas")
    x = rm.Variable([1.0, 2.0])
    assert_close(np.sum(pd.Series([0.0, 0.0]) - x).grad().get(x), [-1, -1])
    assert_close(np.sum(pd.DataFrame([[2.0, 3.0]]) * x).grad().get(x), [2, 3])
    assert_close(np.sum(np.multiply(pd.Series([2.0, 3.0]), x)).grad().get(x), [2, 3])
    assert isinstance(pd.Series([0.0, 0.0]) - rm.Node([1, 2]), pd.Series)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv"])
def test_in_place_operators_rebind_for_renoms_programs(device, loud, monkeypatch, name):
    monkeypatch.setattr(dispatch, "in_place", rebind)
    in_place, op = getattr(operator, f"i{name}"), getattr(operator, name)
    x, plain = rm.Variable([1.0, 2.0]), np.full(2, 3.0)
    assert_close(in_place(plain, x).grad(1).get(x), op(plain, x).grad(1).get(x))
    assert_close(in_place(plain, rm.Node([1, 2])).as_ndarray(), op(3, np.array([1, 2])))
    assert plain.tolist() == [3, 3]
    plain[[1, 0]] = in_place(plain[[1, 0]], rm.Node([1, 2]) * 2)
    assert_close(plain, op(3, np.array([4, 2])))
    assert in_place(like := np.ones_like(x), rm.Node([1, 2])) is like
    with loud("index_set"):
        in_place(np.ones((2, 2))[0], x)


def test_one_number_of_any_rank_starts_a_scalars_gradient(device):
    x = rm.Variable([1.0, 2.0])
    for initial in np.array([2]), [[2]], rm.Node([2]):
        assert_close(np.sum(x).grad(initial).get(x), [2, 2])


def test_a_ufunc_of_a_series_and_a_node_differentiates():
    series, x = pytest.importorskip("pandas").Series([0.0, 3.0]), rm.Variable([1.0, 2.0])
    assert np.sum(np.maximum(series, x)).grad().get(x).tolist() == [1, 0]
    assert type(np.eye(2, dtype=x.dtype).dot(x)) is np.ndarray


@pytest.mark.parametrize("order", [1.0, 2.0, 3.0])
def test_the_order_of_a_norm_differentiates(order):
    assert rm.gradcheck(np.linalg.norm, np.array([1.0, -2.0]), np.array(order))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_whose_operators_differ(loud):
    x, matrix = rm.Variable(np.eye(2)), np.matrix([[1.0, 2], [3, 4]])
    with loud("matrix product"):
        x * matrix
    assert_close(np.multiply(x, matrix) + matrix @ x, [[2, 2], [3, 8]])
    with pytest.raises(TypeError, match=r"np\.matrix"):
        rm.grad(lambda a: np.sum((matrix - a) ** 2))(np.eye(2))
