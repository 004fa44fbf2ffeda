"""Groups, schedules, clipping, accumulation, loss scaling and 16-bit weights, also captured."""

import weakref

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close


def push(opt, w, gradient):
    loss = rm.sum(w * gradient)
    (opt.scale(loss) if isinstance(opt, rm.LossScaler) else loss).grad().update(opt)


def test_groups_by_lazy_model_variable_and_test(device):
    ones = rm.Constant(1)
    model = rm.Sequential([rm.Dense(1, initializer=ones), rm.Dense(1, initializer=ones)])
    free, opt = rm.Variable([1.0]), rm.Sgd(1, 0, weight_decay=0.5)
    head = opt.add_group(model.l1, lr=0.1)
    opt.add_group(lambda variable: variable.weight_decay is None, weight_decay=0)
    for _ in range(8):
        opt.add_group([free], lr=3, weight_decay=0)
    head["lr"] = 0.2
    with model.train():
        rm.sum(model(np.ones((1, 1))) + free).grad().update(opt)
    values = {name: p.as_ndarray().item() for name, p in model.parameters().items()}
    assert values == pytest.approx({"l0.w": -0.5, "l0.b": -1, "l1.w": 0.7, "l1.b": -1})
    assert_close(free, [-2])


def test_a_schedule_scales_the_rate(device):
    w = rm.Variable([0.0])
    opt = rm.Sgd(2, 0, schedule=rm.WarmupSchedule(2, rm.CosineSchedule(2, final=0.5)))
    rates = []
    for _ in range(6):
        rates.append(opt.lr)
        push(opt, w, 1.0)
    assert rates == pytest.approx([1, 2, 2, 1.5, 1, 1])
    assert_close(w, [-8.5])
    assert [rm.StepSchedule([1, 3], 0.5)(step) for step in range(4)] == [1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clip_norm": 6.5}, [1.5, -2, 6]),
        ({"clip_norm": 20}, [3, -4, 12]),
        ({"clip_value": 3.5}, [3, -3.5, 3.5]),
        ({"clip_norm": 6.5, "clip_value": 2}, [1.5, -2, 2]),
    ],
)
def test_clipping_options(device, options, expected):
    a, b = rm.Variable([0.0, 0.0]), rm.Variable([0.0])
    (rm.sum(a * [3.0, -4.0]) + rm.sum(b * 12)).grad().update(rm.Sgd(1, 0, **options))
    assert_close(-np.concatenate([a, b]), expected)


@pytest.mark.parametrize("order", [1, 2, 3, np.inf])
@pytest.mark.parametrize("size", [1.0, 1e25])
def test_gradient_clipping_counts_parameters_only(device, order, size):
    """F13: the largest absolute gradient counts, and intermediates do not."""
    G = np.append(np.random.randn(3000), -9.0) * size
    a, b = rm.Variable(np.zeros(3000)), rm.Variable([0.0])
    held = a / 1000
    grads = (rm.sum(held * (1000 * G[:-1])) + rm.sum(b * G[-1:])).grad()
    norm = np.linalg.norm(G, order)
    assert float(rm.GradientClipping(2, order)(grads)) == pytest.approx(norm, 1e-5)
    assert_close(grads.get(b), G[-1:] * 2 / norm)
    grads.update(rm.Sgd(1, 0))
    assert_close(a, -G[:-1] * 2 / norm, 1e-7)


def test_clipping_zero_or_no_gradients(device):
    w, clip = rm.Variable([1.0]), rm.GradientClipping()
    grads = rm.sum(w * 0).grad()
    assert float(clip(grads)) == 0 and float(clip(rm.Grads())) == 0
    assert_close(grads.get(w), [0])


def test_accumulating_equals_one_large_batch(device):
    x, models = np.random.randn(4, 3, 2, 5), [rm.Dense(2, input_size=5) for _ in range(2)]
    models[1].copy_params(models[0])
    small, large = rm.Adam(0.1, accumulate=3, clip_norm=1), rm.Adam(0.1, clip_norm=1)
    for batches in x:
        with models[0].train(), models[1].train():
            for batch in batches:
                rm.mean(models[0](batch) ** 2).grad().update(small)
            rm.mean(models[1](batches.reshape(6, 5)) ** 2).grad().update(large)
    assert small.steps == 4
    assert_close(models[0].params.w, models[1].params.w)


def test_accumulating_updates_what_any_batch_reached_and_no_more(device):
    a, b, opt = rm.Variable([0.0]), rm.Variable([0.0]), rm.Sgd(1, 0.5, False, accumulate=2)
    for w in a, b, b, b:
        push(opt, w, 2.0)
    assert_close(np.concatenate([a, b]), [-1, -3.5])


@pytest.mark.parametrize("scaled", [False, True])
def test_flush_applies_the_mean_of_a_remainder_once(device, scaled):
    w, opt = rm.Variable([0.0]), rm.Sgd(1, 0, accumulate=4)
    updater = rm.LossScaler(opt) if scaled else opt
    for gradients in [1.0, 2.0, 6.0], [], [4.0] * 5:
        for gradient in gradients:
            push(updater, w, gradient)
        updater.flush()
    assert_close(w, [-11])
    assert opt.steps == 3


def test_flush_reaches_complex_variables():
    w, opt = rm.Variable([1 + 2j]), rm.Sgd(0.25, 0, accumulate=3)
    rm.sum(np.abs(w) ** 2).grad().update(opt)
    opt.flush()
    assert_close(w, [0.5 + 1j])


def test_scaled_gradients_are_the_true_ones(device):
    w, scaler = rm.Variable([2.0, 0.0], weight_decay=0.5), rm.LossScaler(rm.Sgd(1, 0))
    assert_close(scaler.scale(rm.sum(w * [2.0, 4.0])).grad().get(w), [3, 4], 0)
    grads = scaler.scale(rm.sum(w * [2.0, 4.0])).grad()
    assert float(rm.GradientClipping(2.5)(grads)) == 5
    grads.update(scaler)
    assert_close(w, [0.5, -2])


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("clip", [lambda grads: None, rm.GradientClipping(1)])
def test_a_skipped_step_changes_no_weight_state_or_count(device, bad, clip):
    gradients, results = np.random.randn(3, 2000), []
    spoilt = np.append(gradients[0, 1:], bad)
    for sequence in gradients, [gradients[0], spoilt, *gradients[1:]]:
        w, other = rm.Variable(np.ones(2000)), rm.Variable([1.0])
        scaler = rm.LossScaler(rm.AdamW(0.1, clip_norm=3))
        for G in sequence:
            with np.errstate(invalid="ignore"):
                grads = scaler.scale(rm.sum(w * G) + rm.sum(other)).grad()
            clip(grads)
            grads.update(scaler)
        results.append(np.concatenate([w, other]))
    assert_close(*results, 0)
    assert (scaler.skipped, scaler.loss_scale) == (1, 32768)


def test_the_scale_grows_after_a_run_of_good_steps(device):
    w, scaler, scales = rm.Variable([0.0]), rm.LossScaler(rm.Sgd(), 8), []
    scaler.interval = 2
    for G in 1.0, 1.0, 1.0, np.inf, 1.0, 1.0:
        with np.errstate(invalid="ignore"):
            push(scaler, w, G)
        scales.append(scaler.loss_scale)
    assert scales == [8, 16, 16, 8, 8, 16]


def test_an_overflow_drops_the_whole_accumulated_step(device):
    w, scaler = rm.Variable([0.0]), rm.LossScaler(rm.Sgd(1, 0, accumulate=2))
    for G in np.inf, 1.0, 2.0, 4.0:
        with np.errstate(invalid="ignore"):
            push(scaler, w, G)
    assert_close(w, [-3])
    assert scaler.skipped == 1


@pytest.mark.gpu
def test_loss_scaling_rescues_small_float16_gradients(gpu):
    model, scaler = rm.Dense(8, initializer=rm.Constant(0)), rm.LossScaler(rm.Sgd(2.0**28, 0))
    with model.train(), rm.autocast("float16"):
        loss = rm.sum(model(np.ones((1, 8))).astype(np.float32) * 2.0**-28)
    scaler.scale(loss).grad().update(scaler)
    assert_close(model.params.w, -np.ones((8, 8)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stochastic_rounding_keeps_steps_that_nearest_rounding_loses(device, dtype):
    pytest.importorskip("ml_dtypes")
    means = []
    for stochastic in False, True:
        model = rm.Model()
        model.params.w = rm.Variable(np.repeat([1.0, -1.0], 2000))
        model.astype(dtype)
        opt = rm.Sgd(2.0**-13, 0, stochastic_rounding=stochastic)
        for _ in range(16):
            with model.train():
                push(opt, model.params.w, np.ones(4000))
        assert model.params.w.dtype.name == dtype
        means.append(model.params.w.as_ndarray().astype(float).reshape(2, -1).mean(1) - [1, -1])
    assert not means[0].any()
    assert means[1] == pytest.approx([-(2.0**-9)] * 2, rel=0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("accumulate", [1, 3])
def test_captured_steps_equal_plain_ones(gpu, accumulate):
    """Two updates in a step, with a schedule, a changed rate, clipping and an overflow."""
    x, results = np.random.randn(12, 4, 5), []
    x[7, 0, 0] = np.inf
    for wrap in (lambda step: step), rm.capture:
        model = rm.Dense(3, initializer=rm.Constant(0.5))
        opt = rm.Adam(0.1, schedule=rm.CosineSchedule(30), accumulate=accumulate)
        scaler, clip = rm.LossScaler(opt, interval=3), rm.GradientClipping(4)

        def step(x, model=model, scaler=scaler, clip=clip):
            for sign in 1, -1:
                with model.train():
                    grads = scaler.scale(rm.sum((model(x) + sign) ** 2)).grad()
                clip(grads)
                grads.update(scaler)

        step = wrap(step)
        for t, batch in enumerate(x):
            opt._lr, opt._clip_norm = 0.1 if t < 5 else 0.02, None if t < 9 else 0.5
            step(batch)
        results.append((model.params.w.as_ndarray(), opt.steps, scaler.loss_scale, scaler.skipped))
    assert_close(results[1][0], results[0][0], 0)
    assert results[1][1:] == results[0][1:] and results[0][3] > 0


@pytest.mark.gpu
def test_capture_refuses_an_optimizer_that_runs_in_python(gpu):
    class Plain(rm.Optimizer):
        def __call__(self, dy, node):
            return dy

    w, opt = rm.Variable([1.0]), Plain()
    with pytest.raises(ValueError, match="Plain computes its steps in Python"):
        rm.capture(lambda: push(opt, w, 1.0))()


@pytest.mark.gpu
def test_captured_steps_that_accumulate_for_different_variables(gpu):
    a, b, opt = rm.Variable([0.0]), rm.Variable([0.0]), rm.Sgd(1, 0, accumulate=2)
    step_a, step_b = rm.capture(lambda: push(opt, a, 2.0)), rm.capture(lambda: push(opt, b, 2.0))
    for step in [step_b] * 2 + [step_a] * 8 + [step_b, step_a] * 4:
        step()
    assert_close(np.concatenate([a, b]), [-12, -6])


def test_a_group_of_variables_follows_them_through_astype():
    model, opt = rm.Dense(1, (1,), initializer=np.zeros), rm.Sgd(lr=1.0, momentum=0)
    opt.add_group(model.params.b, lr=0.25)
    model.astype("float16").astype("float64")
    with model.train():
        loss = rm.sum(model(np.ones((1, 1))))
    loss.grad().update(opt)
    assert (model.params.w.item(), model.params.b.item()) == (-1.0, -0.25)


@pytest.mark.parametrize("held", [False, True])
def test_an_accumulated_gradient_counts_in_the_norm_whoever_holds_its_variable(held):
    opt = rm.Sgd(1.0, momentum=0, accumulate=2, clip_norm=1.0)
    w, others = rm.Variable([0.0]), [rm.Variable([0.0])]
    rm.sum(3 * w + 8 * others[0]).grad().update(opt)
    other = weakref.ref(others[0] if held else others.pop())
    rm.sum(3 * w).grad().update(opt)
    assert w.item() == pytest.approx(-3 / 5)
    assert (other() is not None) == held
