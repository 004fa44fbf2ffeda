"""Attention at sizes that span several tiles of the fused kernels, and inside a transformer."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import renomlike as rm
from renomlike.cpu import attention as blocks
from renomlike.cuda.cudnn import attention as cudnn
from renomlike.cuda.kernels import attention as fused
from renomlike.cuda.runtime import replay

from ...helpers import assert_close
from ..cases.attention import reference

MASKS = {
    "none": {},
    "causal": {"causal": True},
    "lengths": {"lengths": [0, 67], "causal": True},
    "end": {"causal": "end"},
    "window": {"causal": "end", "lengths": [75, 50], "window": 20},
    "padding": {"mask": np.arange(75) >= [[[[0]]], [[[19]]]]},
    "mask": {"mask": np.random.default_rng(0).random((2, 1, 1, 75)) < [[[[0.5]]], [[[0.02]]]]},
}


def draw(queries=70, keys=75, depth=8, value_depth=8, heads=1, shared=1):
    """q, k, v and dy, which 16 bits hold exactly."""
    shapes = (queries, depth), (keys, depth), (keys, value_depth), (queries, value_depth)
    sizes = zip((heads, shared, shared, heads), shapes, strict=True)
    return [np.round(np.random.randn(2, count, *shape) * 16) / 16 for count, shape in sizes]


def run(arrays, **options):
    """The result and the gradients. A fifth array is the bias."""
    inputs = [rm.Variable(array) for array in arrays[:3] + arrays[4:]]
    y = rm.attention(*inputs[:3], bias=inputs[3] if arrays[4:] else None, **options)
    grads = rm.sum(y * arrays[3]).grad()
    return [y.as_ndarray(), *(rm.to_value(grads.get(x)) for x in inputs)]


def assert_matches_cpu(arrays, tol, **options):
    actual = run(arrays, **options)
    with rm.cuda.disable_cuda(), rm.config.using(precision=np.float64):
        expected = run(arrays, **options)
    assert_close(expected[0], reference(*arrays[:3], *arrays[4:], **options), 1e-12)
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, tol)


@pytest.fixture
def calls(monkeypatch):
    """The fused calls that did the work."""
    made = []

    def spy(label, function):
        def call(*args):
            result = function(*args)
            if result is not False:
                made.append(label)
            return result

        return call

    monkeypatch.setattr(cudnn.habits, "is_worth_compiling", lambda *args: True)
    for label, module in (("ours", fused), ("cudnn", cudnn)):
        for name in ("forward", "backward"):
            monkeypatch.setattr(module, name, spy(label, getattr(module, name)))
    return made


@pytest.mark.gpu
@pytest.mark.parametrize("masks", MASKS)
def test_float32_runs_fused_and_keeps_its_accuracy(gpu, calls, masks):
    assert_matches_cpu(draw(heads=4, shared=2), 1e-5, **MASKS[masks])
    assert calls == ["ours", "ours"]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(130, 130, 64, 64), (70, 37, 72, 20)])
def test_tf32(gpu, calls, sizes):
    rm.config.set(tf32=True)
    assert_matches_cpu(draw(*sizes), 2e-3, causal=True)
    assert calls == ["ours", "ours"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "masks"), [("bfloat16", "causal"), ("float16", "none")])
def test_16_bits_run_on_cudnn(gpu, calls, dtype, masks):
    with rm.autocast(dtype):
        assert_matches_cpu(draw(70, 75, 64, 64, 4, 2), 2e-2, **MASKS[masks])
    assert calls == ["cudnn", "cudnn"]


@pytest.mark.gpu
def test_repeated_calls_of_cudnn_are_replayed_on_new_values(gpu, calls):
    replay.forget()
    with rm.autocast("bfloat16"):
        for _ in range(8):
            assert_matches_cpu(draw(70, 75, 64, 64, 4, 2), 2e-2, causal=True)
    assert set(calls) == {"cudnn"} and any(replay._replays().graphs.values())


@pytest.mark.gpu
def test_packed_self_attention_runs_on_cudnn(gpu, calls):
    layer, x = rm.MultiHeadAttention(2, causal=True), rm.Variable(np.random.randn(2, 40, 128))

    def step():
        with layer.train():
            y = layer(x)
        grads = rm.sum(y * y).grad()
        return [rm.to_value(a) for a in (y, grads.get(x), grads.get(layer.params.w))]

    with rm.autocast("bfloat16"):
        actual = step()
    with rm.cuda.disable_cuda():
        for a, b in zip(actual, step(), strict=True):
            assert_close(a, b, 3e-2)
    assert calls == ["cudnn", "cudnn"]


@pytest.mark.gpu
@pytest.mark.parametrize("reason", ["use_cudnn", "deterministic", "missing"])
def test_16_bits_without_cudnn(gpu, calls, monkeypatch, reason):
    if reason == "missing":
        monkeypatch.setattr(cudnn, "_frontend", lambda: None)
    else:
        rm.config.set(**{reason: reason == "deterministic"})
    with rm.autocast("bfloat16"):
        assert_matches_cpu(draw(9, 9), 2e-2, causal=True)
    assert calls == ["ours", "ours"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "depth"), [("bfloat16", 128), ("float16", 20)])
@pytest.mark.parametrize("masks", ["lengths", "window", "mask"])
def test_16_bits_with_masks_run_fused(gpu, calls, dtype, depth, masks):
    with rm.autocast(dtype):
        assert_matches_cpu(draw(70, 75, depth, depth, 2), 2e-2, **MASKS[masks])
    assert calls == ["ours", "ours"]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "depth"), [("bfloat16", 128), ("float16", 20), (None, 64)])
def test_one_query_over_many_keys(gpu, calls, dtype, depth):
    arrays, mask = draw(1, 700, depth, depth, 4, 2), np.random.rand(700) < 0.9
    with rm.autocast(dtype) if dtype else contextlib.nullcontext():
        tol = 2e-2 if dtype else 1e-5
        assert_matches_cpu(arrays, tol, lengths=[0, 650], mask=mask)
        assert_matches_cpu([*arrays, arrays[1][0, 0, :, 0]], tol, causal="end", window=300)
    assert calls == ["ours"] * 4


@pytest.mark.parametrize("shape", [(4, 70, 75), (2, 1, 1, 75)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_bias_takes_gradients(device, calls, shape, deterministic):
    rm.config.set(deterministic=deterministic)
    assert_matches_cpu([*draw(heads=4, shared=2), np.random.randn(*shape)], 1e-5, causal="end")
    assert calls == ["ours", "ours"] * (device == "gpu")


@pytest.mark.parametrize("masks", MASKS)
def test_blocks_on_the_cpu_give_what_the_formula_gives(float64, monkeypatch, masks):
    monkeypatch.setattr(blocks, "_QUERIES", 16)
    monkeypatch.setattr(blocks, "_SCORES", 5000)
    monkeypatch.setattr(blocks, "_KEPT_KEYS", 0)
    assert_agrees_with_the_formula(draw(heads=6, shared=3), 1e-12, dropout=0.3, **MASKS[masks])


def assert_agrees_with_the_formula(arrays, tol, **options):
    q, k, v, bias = inputs = [*map(rm.Variable, arrays[:3]), rm.Variable(np.random.randn(70, 75))]
    loss = rm.sum(rm.attention(q, k, v, bias=bias, **options) * arrays[3])
    fast, formula = loss.grad(detach_graph=False), loss.grad(create_graph=True)
    for x in inputs:
        assert_close(fast.get(x), formula.get(x), tol)
    # The result is linear in v, so this ties forward to backward.
    assert_close(loss, np.sum(rm.to_value(fast.get(v)) * arrays[2]), 100 * tol)


def test_dropout_drops_the_same_weights_in_backward(device):
    assert_agrees_with_the_formula(draw(heads=4, shared=2), 1e-5, dropout=0.4, causal=True)


def test_dropout_drops_its_share_anew_on_each_call(device):
    q, v = np.zeros((2, 2, 64, 64)), np.broadcast_to(np.eye(64), (2, 2, 64, 64))
    a, b = (rm.attention(q, q, v, dropout=0.25).as_ndarray() * 64 for _ in range(2))
    assert_close(a[a != 0], np.full((a != 0).sum(), 4 / 3))
    for one, other in (a, b), (a[0], a[1]), (a[:, 0], a[:, 1]), (a[..., 1:], a[..., :-1]):
        assert abs(np.mean((one == 0) & (other == 0)) - 1 / 16) < 0.01


def test_long_sequences_take_memory_in_proportion():
    arrays = draw(2048, 2048)
    tracemalloc.start()
    run(arrays, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048 * 2048 * 4 / 2


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize(
    "hiding", [{"lengths": [3, 0]}, {"mask": np.arange(5) < [[[[3]]], [[[0]]]]}]
)
def test_what_is_hidden_reaches_nothing(device, bad, fusion, hiding):
    rm.config.set(fusion=fusion)
    q, k, v, dy = arrays = draw(4, 5, heads=2)
    expected = run(arrays, **hiding)
    k[:, :, 3:] = v[:, :, 3:] = q[1] = k[1] = v[1] = bad
    for a, b in zip(run(arrays, **hiding), expected, strict=True):
        assert_close(a, b)
        assert not a[1].any()


def test_a_bias_of_minus_infinity_hides(device):
    arrays, mask = draw(3, 5), np.arange(5) < [[2], [0], [5]]
    with_bias = run([*arrays, np.where(mask, 0, -np.inf)])
    for a, b in zip(with_bias, run(arrays, mask=mask), strict=False):
        assert_close(a, b)


@pytest.mark.gpu
def test_masks_on_the_device(gpu):
    q, k, v, _ = draw(4, 5)
    mask, lengths = np.random.rand(4, 5) < 0.6, np.array([5, 2])
    on_device = {"mask": rm.GPUValue(mask, dtype=bool), "lengths": rm.Node(lengths) * 1}
    expected = reference(q, k, v, mask=mask, lengths=lengths)
    assert_close(rm.attention(q, k, v, **on_device), expected)
    with pytest.raises(IndexError, match="6"):
        rm.attention(q, k, v, lengths=rm.Node([6, 2]) * 1).as_ndarray()


def test_large_scores_do_not_overflow(device):
    q, k, v, dy = draw(5, 6)
    assert_matches_cpu([q * 32, k * 32, v, dy], 1e-3, causal=True)


@pytest.mark.parametrize("spoilt", [1, 2], ids=["k", "v"])
def test_nan_reaches_just_the_queries_that_see_it(device, spoilt):
    q, k, v, _ = arrays = draw(3, 3)
    arrays[spoilt][0, 0, 1] = np.nan
    y = rm.attention(q, k, v, causal=True).as_ndarray()
    assert np.isnan(y).all(-1).tolist() == [[[False, True, True]], [[False] * 3]]


def test_a_mask_changed_afterwards_does_not_count(device):
    q, k, v, _ = draw(3, 3)
    mask, v = np.eye(3, dtype=bool), rm.Variable(v)
    y = rm.attention(q, k, v, mask=mask)
    mask[:] = False
    assert_close(rm.sum(y).grad().get(v), np.ones(v.shape))


def test_an_additive_mask_of_ints_is_not_taken_for_its_opposite():
    q = np.ones((1, 1, 2, 4))
    with pytest.raises(TypeError, match="mask == 0"):
        rm.attention(q, q, q, mask=[0, -10000])


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("hide", [{"lengths": [2]}, {"mask": np.arange(3) < 2}])
def test_nan_in_a_layers_hidden_steps_spoils_no_gradient(device, cross, hide):
    layer, x, found = rm.MultiHeadAttention(2, input_size=4), np.random.randn(1, 3, 4), []
    for padding in 7, np.nan:
        x[0, 2] = padding
        with layer.train():
            y = layer(x[:, :2], x, **hide) if cross else layer(x, **hide)
            found.append(rm.sum(y[:, :2] ** 2).grad().get(layer.params.w))
    assert_close(*found)
