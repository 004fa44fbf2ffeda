"""The update rules, their state, and optimizers written by users."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import renomlike as rm
from renomlike.base import layout
from renomlike.base.dtypes import bfloat16
from renomlike.cuda import runtime
from renomlike.cuda.kernels import multi_tensor
from renomlike.cuda.lowering import fusion

from ..helpers import assert_close


def _sgd(G, s, t, lr=0.1, momentum=0.4, nesterov=True):
    s[0] = momentum * s[0] + lr * G
    return momentum * s[0] + lr * G if nesterov else s[0]


def _clamped(G, s, t, minimum, maximum):
    return np.clip(_sgd(G, s, t), minimum, maximum)


def _adagrad(G, s, t):
    s[0] = s[0] + G**2
    return 0.01 * G / (np.sqrt(s[0]) + 1e-8)


def _rmsprop(G, s, t, momentum=0.0):
    s[0] = 0.9 * s[0] + 0.1 * G**2
    s[1] = momentum * s[1] + G / (np.sqrt(s[0]) + 1e-8)
    return 0.001 * s[1]


def _adadelta(G, s, t):
    s[0] = 0.95 * s[0] + 0.05 * G**2
    step = G * np.sqrt((s[1] + 1e-8) / (s[0] + 1e-8))
    s[1] = 0.95 * s[1] + 0.05 * step**2
    return step


def _adam(G, s, t, lr=0.001, g=0.999, b=0.9, epsilon=1e-8):
    s[0], s[1] = b * s[0] + (1 - b) * G, g * s[1] + (1 - g) * G**2
    return lr * s[0] / (1 - b**t) / (np.sqrt(s[1] / (1 - g**t)) + epsilon)


def _adamax(G, s, t):
    s[0], s[1] = 0.9 * s[0] + 0.1 * G, np.maximum(0.999 * s[1], abs(G))
    return 0.001 * s[0] / (1 - 0.9**t) / (s[1] + 1e-8)


RULES = [
    (rm.Sgd, _sgd, {}),
    (rm.Sgd, _sgd, {"nesterov": False, "momentum": 0.9}),
    (rm.ClampedSgd, _clamped, {"minimum": -0.05, "maximum": 0.1}),
    (rm.Adagrad, _adagrad, {}),
    (rm.Rmsprop, _rmsprop, {}),
    (rm.Rmsprop, _rmsprop, {"momentum": 0.8}),
    (rm.Adadelta, _adadelta, {}),
    (rm.Adam, _adam, {}),
    (rm.Adam, _adam, {"b": 0, "g": 0.5, "epsilon": 0.1}),
    (rm.Adamax, _adamax, {}),
]


def gradients_of(variables, gradients):
    return sum(rm.sum(w * g) for w, g in zip(variables, gradients, strict=True)).grad()


def push(opt, w, gradient):
    rm.sum(w * gradient).grad().update(opt)


@pytest.mark.parametrize(("kind", "reference", "settings"), RULES)
def test_each_rule_follows_its_formula(device, kind, reference, settings):
    """F12: Adamax is not Adam."""
    shapes = [(), (0, 3), (3, 7), (2051,)]
    variables, opt = [rm.Variable(np.zeros(shape)) for shape in shapes], kind(**settings)
    expected, states = [0.0] * 4, [[0.0, 0.0] for _ in shapes]
    for t in range(1, 5):
        gradients = [np.random.standard_normal(shape) for shape in shapes]
        gradients_of(variables, gradients).update(opt)
        for j, G in enumerate(gradients):
            expected[j] = expected[j] - reference(G, states[j], t, **settings)
    for w, values in zip(variables, expected, strict=True):
        np.testing.assert_allclose(w.as_ndarray(), values, rtol=1e-5, atol=2e-7, equal_nan=False)


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        (lambda: rm.AdamW(0.1, weight_decay=0.2), "AdamW", {"lr": 0.1, "weight_decay": 0.2}),
        (lambda: rm.Adam(0.1, weight_decay=0.2), "Adam", {"lr": 0.1, "weight_decay": 0.2}),
        (lambda: rm.Rmsprop(0.01, 0.99, momentum=0.7), "RMSprop", {"momentum": 0.7}),
        (lambda: rm.Sgd(0.1, 0.9, False), "SGD", {"lr": 0.1, "momentum": 0.9}),
    ],
)
def test_agrees_with_pytorch(float64, ours, name, theirs):
    torch = pytest.importorskip("torch")
    w, opt = rm.Variable(np.random.randn(9)), ours()
    peer = torch.tensor(w.as_ndarray(), requires_grad=True)
    peer_opt = getattr(torch.optim, name)([peer], **theirs)
    for G in np.random.randn(6, 9):
        push(opt, w, G)
        peer.grad = torch.tensor(G)
        peer_opt.step()
    assert_close(w, peer.detach().numpy(), 1e-12)


@pytest.mark.parametrize("kind", [rm.ClampedSgd, rm.AdamW, rm.Adamax])
def test_numba_gives_the_same_bits(kind):
    pytest.importorskip("numba")
    start, gradients, results = np.random.randn(40000), np.random.randn(3, 40000), []
    for use_numba in (True, False):
        w, opt = rm.Variable(start), kind(weight_decay=0.1, clip_value=0.01, clip_norm=5)
        with rm.config.using(use_numba=use_numba):
            for G in gradients:
                push(opt, w, G)
        results.append(w.as_ndarray())
    np.testing.assert_array_equal(*results)


def test_state_does_not_stick_at_a_denormal():
    w, opt = rm.Variable([0.0]), rm.Adam()
    push(opt, w, 1e-35)
    for _ in range(128):
        push(opt, w, 0.0)
    assert not opt._states.get(w).read()[0].any()


def test_calling_returns_the_step_and_leaves_the_node(device):
    w, opt, state = rm.Variable(np.ones((2, 3))), rm.Adam(), [0.0, 0.0]
    for t, G in enumerate(np.random.randn(3, 2, 3), 1):
        assert_close(opt(G, w) * 1000, _adam(G, state, t) * 1000)
    assert_close(opt(rm.Node(G), w).as_ndarray() * 1000, _adam(G, state, 4) * 1000)
    assert_close(w, np.ones((2, 3)), 0)


def test_settings_can_be_assigned_between_steps(device):
    w, opt, state = rm.Variable([0.0]), rm.Sgd(), [0.0]
    expected = 0.0
    for opt._lr, opt._momentum in (0.1, 0.4), (0.5, 0.4), (np.float32(0.5), 0.9):
        push(opt, w, 1.0)
        expected -= _sgd(1.0, state, 0, float(opt._lr), opt._momentum)
    assert_close(w, [expected])


def test_each_variable_has_its_own_count_and_reset_clears_it(device):
    a, b, opt = rm.Variable([0.0]), rm.Variable([0.0]), rm.Adam(lr=1)
    push(opt, a, 5.0)
    gradients_of([a, b], [5.0, -3.0]).update(opt)
    opt.reset()
    push(opt, a, -1.0)
    assert_close(np.concatenate([a, b]), [-1, 1])


def test_state_dies_with_its_variable(device):
    """F12: a new Variable at a dead one's address starts afresh."""
    opt = rm.Sgd(1, 0.5, False)
    for _ in range(20):
        w = rm.Variable([0.0])
        push(opt, w, 1.0)
        assert_close(w, [-1])
        state = weakref.ref(opt._states.get(w))
        del w
        assert state() is None


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda pair: copy.deepcopy(pair[::-1])[::-1],
        lambda pair: pickle.loads(pickle.dumps(pair)),
    ],
)
def test_a_copy_of_model_and_optimizer_goes_on_alike(device, duplicate):
    model, opt = rm.Dense(3), rm.Adam(0.1, schedule=rm.CosineSchedule(5))
    opt.add_group(model, b=0.5)
    pairs = [(model, rm.LossScaler(opt))]
    for step, x in enumerate(np.random.randn(4, 2, 5)):
        if step == 2:
            pairs.append(duplicate(pairs[0]))
            gc.collect()
        for each, scaler in pairs:
            with each.train():
                scaler.scale(rm.sum(each(x) ** 2)).grad().update(scaler)
    assert_close(pairs[1][0].params.w, model.params.w, 0)


def test_a_copy_of_the_optimizer_alone_serves_the_same_variables():
    w, opt = rm.Variable([0.0]), rm.Sgd(1, 0.5, False)
    opt.add_group(w, lr=2)
    push(opt, w, 1.0)
    assert_close(copy.deepcopy(opt)(1.0, w), [3])
    assert_close(opt(1.0, w), [3])


def test_a_live_graph_keeps_the_old_weights(device):
    w = rm.Variable([3.0])
    loss = rm.sum(w * w)
    loss.grad(detach_graph=False).update(rm.Sgd(1, 0))
    assert_close(loss.grad().get(w), [6])
    assert_close(w, [-3])


def test_gradients_that_read_each_others_weights(device):
    a, b = rm.Variable([2.0]), rm.Variable([5.0])
    rm.sum(a * b).grad().update(rm.Sgd(1, 0))
    assert_close(np.concatenate([a, b]), [-3, 3])


def test_a_weight_with_its_own_decay_moves(device):
    """F2."""
    w = rm.Variable([2.0], weight_decay=0.5)
    push(rm.Sgd(1, 0), w, 0.25)
    assert_close(w, [0.75])


class Hooks(rm.Optimizer):
    def __init__(self):
        self.rate = 0.5

    def _get_cpu(self, dy, node):
        return self.rate * dy

    def _get_gpu(self, dy, node):
        return self.rate * rm.get_gpu(dy)


class Called(rm.Optimizer):
    def __call__(self, dy, node):
        return dy / 2


class Halved(rm.Sgd):
    def __init__(self):
        self._lr, self._momentum = 1, 0

    def __call__(self, dy, node):
        return super().__call__(dy, node) / 2


@pytest.mark.parametrize("kind", [Hooks, Called, Halved])
def test_optimizers_written_by_users(device, kind):
    w, opt = rm.Variable([1.0, 2.0]), kind()
    push(opt, w, [4.0, 2.0])
    opt.reset()
    scaler = rm.LossScaler(opt)
    for gradient in np.inf, 2.0:
        with np.errstate(invalid="ignore"):  # The overflowing loss is inf - inf.
            scaler.scale(rm.sum(w * gradient)).grad().update(scaler)
    assert_close(w, [-2, 0])
    assert scaler.skipped == 1


def test_a_subclass_with_hooks_keeps_the_options(device):
    class Doubled(rm.Sgd):
        def __call__(self, dy, node):
            return 2 * super().__call__(dy, node)

    w = rm.Variable([0.0, 0.0])
    opt = Doubled(1, 0, clip_norm=5, accumulate=2, schedule=rm.StepSchedule(1, 0.5))
    for G in [12.0, 0.0], [0.0, 16.0], [2.0, 0.0], [0.0, 0.0]:
        push(opt, w, G)
    assert_close(w, [-7, -8])


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: rm.Sgd(lr=-1), ValueError, "Sgd: lr"),
        (lambda: rm.Sgd(lr="0.1"), TypeError, "lr"),
        (lambda: rm.Sgd(lr=rm.CosineSchedule(3)), TypeError, "schedule="),
        (lambda: rm.Adam(b=1), ValueError, "below 1"),
        (lambda: rm.Adam(clip_norm=0), ValueError, "clip_norm"),
        (lambda: rm.Adam(accumulate=0.5), ValueError, "accumulate"),
        (lambda: rm.Adam(rm.Dense(1, (2,)).parameters()), TypeError, "takes no parameters"),
        (lambda: rm.Adam(schedule=3), TypeError, "schedule"),
        (lambda: rm.ClampedSgd(minimum=2, maximum=1), ValueError, "minimum"),
        (lambda: rm.Adam().add_group(rm.Dense(1), rate=1), TypeError, "'rate'"),
        (lambda: rm.Adam().add_group(rm.Dense(1).params, lr=1), ValueError, "lazy"),
        (lambda: rm.Adam().add_group("l0", lr=1), TypeError, "str"),
        (lambda: rm.Adam(clip_norm=1)(1.0, rm.Variable([1.0])), ValueError, "grads.update"),
        (lambda: rm.Adam()(np.ones(3), rm.Variable([1.0, 2.0])), ValueError, "does not fit"),
        (lambda: rm.Optimizer()(1.0, rm.Variable([1.0])), TypeError, "_get_cpu"),
        (lambda: rm.CosineSchedule(0), ValueError, "steps"),
        (lambda: rm.LossScaler(rm.Adam), TypeError, "optimizer"),
        (lambda: rm.GradientClipping(-1), ValueError, "threshold"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_a_bad_assigned_rate_changes_nothing(device):
    w, opt = rm.Variable([1.0]), rm.Sgd()
    opt._lr = np.nan
    with pytest.raises(ValueError, match="lr"):
        push(opt, w, 1.0)
    assert w.as_ndarray() == 1 and opt.steps == 0


@pytest.mark.gpu
def test_state_survives_moves_and_a_new_arrangement(gpu):
    shape = 3, 5, 2, 2
    w, opt, state, expected = rm.Variable(np.zeros(shape)), rm.Adam(0.1), [0.0, 0.0], 0.0
    for t, on_gpu in enumerate([False, True, True, True, False, True], 1):
        if t == 3:
            w._arrange(layout.Arrangement(layout.channels_last(4), (2, 3)))
        G = np.random.randn(*shape)
        with rm.cuda.use_cuda(on_gpu):
            push(opt, w, G)
        expected = expected - _adam(G, state, t, lr=0.1)
    assert_close(w, expected)


@pytest.mark.gpu
def test_many_tensors_of_mixed_types_take_few_launches(gpu, monkeypatch):
    values = [np.random.randn(1 + j * 13) for j in range(100)]
    variables = [rm.Variable(np.zeros(len(v))) for v in values[:-1]]
    with rm.config.using(precision=np.float64):
        variables.append(rm.Variable(np.zeros(len(values[-1]))))
    # Sliced, so that the gradients are not aligned.
    gradients = [
        runtime.upload(np.append(0, v).astype(w.dtype))[1:]
        for v, w in zip(values, variables, strict=True)
    ]
    names, kernel = [], multi_tensor._kernel
    monkeypatch.setattr(multi_tensor, "_kernel", lambda *a: names.append(a[0]) or kernel(*a))
    rm.Sgd(1, 0, clip_norm=1)._update(variables, gradients)
    assert names.count("update") == 3
    norm = np.linalg.norm(np.concatenate(values))
    for w, v in zip(variables, values, strict=True):
        assert_close(w, -v / norm, 1e-7)


@pytest.mark.gpu
def test_one_pass_reads_16_bit_gradients_and_writes_the_16_bit_copy(gpu):
    w, low = rm.Variable(np.random.randn(3, 5)), bfloat16()
    before, G = w.as_ndarray(), np.arange(15.0).reshape(3, 5)
    w._cast_on_device(low)
    narrow = fusion.force(fusion.cast(runtime.upload(G.astype(np.float32)), low))
    gradient = fusion.cast(narrow, w.dtype)
    rm.Sgd(0.5, 0)._update([w], [gradient])
    assert fusion.is_waiting(gradient)
    assert_close(w, before - G / 2)
    assert_close(runtime.download(w._forms.low), w.as_ndarray().astype(low).astype(np.float32), 0)


@pytest.mark.gpu
def test_running_out_of_memory_changes_no_weight(gpu, monkeypatch):
    variables, opt = [rm.Variable([1.0]), rm.Variable([1.0, 1.0])], rm.Adam(lr=1)
    grads, buffer, made = gradients_of(variables, [1.0, 1.0]), multi_tensor.StateBuffer, []

    def only_one(*args):
        if made:
            raise MemoryError("no room")
        made.append(buffer(*args))
        return made[0]

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="weights are intact"):
        patch.setattr(multi_tensor, "StateBuffer", only_one)
        grads.update(opt)
    assert_close(np.concatenate(variables), [1, 1, 1], 0)
    grads.update(opt)
    assert_close(np.concatenate(variables), [0, 0, 0])


@pytest.mark.gpu
def test_a_16_bit_copy_that_appears_after_the_first_update_is_kept_up_to_date(gpu):
    model, opt, x = rm.Dense(8, initializer=rm.Constant(0)), rm.Sgd(1, 0), np.ones((1, 8))
    for step, low in enumerate([None, "bfloat16", "bfloat16", "float16", "float16", "bfloat16"]):
        with model.train(), rm.autocast(low):
            loss = rm.sum(model(x))
        assert float(loss) == -72 * step
        loss.grad().update(opt)
