"""Attention at sizes that span several tiles of the fused kernels, and inside a transformer."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda.cudnn import attention as cudnn
from renomlike.cuda.kernels import attention as fused

from ...helpers import assert_close
from ..cases.attention import reference

MASKS = {
    "none": {},
    "causal": {"causal": True},
    "lengths": {"lengths": [0, 67], "causal": True},
    "mask": {"mask": np.random.default_rng(0).random((2, 1, 1, 75)) < [[[[0.5]]], [[[0.02]]]]},
}


def draw(queries=70, keys=75, depth=8, value_depth=8):
    """q, k, v and dy, which 16 bits hold exactly."""
    shapes = (queries, depth), (keys, depth), (keys, value_depth), (queries, value_depth)
    return [np.round(np.random.randn(2, 1, *shape) * 16) / 16 for shape in shapes]


def run(arrays, **options):
    inputs = [rm.Variable(array) for array in arrays[:3]]
    y = rm.attention(*inputs, **options)
    grads = rm.sum(y * arrays[3]).grad()
    return [y.as_ndarray(), *(rm.to_value(grads.get(x)) for x in inputs)]


def assert_matches_cpu(arrays, tol, **options):
    actual = run(arrays, **options)
    with rm.cuda.disable_cuda(), rm.config.using(precision=np.float64):
        expected = run(arrays, **options)
    assert_close(expected[0], reference(*arrays[:3], **options), 1e-12)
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

    for label, module in (("ours", fused), ("cudnn", cudnn)):
        for name in ("forward", "backward"):
            monkeypatch.setattr(module, name, spy(label, getattr(module, name)))
    return made


@pytest.mark.gpu
@pytest.mark.parametrize("masks", MASKS)
def test_float32_runs_fused_and_keeps_its_accuracy(gpu, calls, masks):
    assert_matches_cpu(draw(), 1e-5, **MASKS[masks])
    assert calls == ["ours", "ours"]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(130, 130, 64, 64), (70, 37, 72, 20)])
def test_tf32(gpu, calls, sizes):
    rm.config.set(tf32=True)
    assert_matches_cpu(draw(*sizes), 2e-3, causal=True)
    assert calls == ["ours", "ours"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "masks"), [("bfloat16", "causal"), ("bfloat16", "lengths"), ("float16", "none")]
)
def test_16_bits_run_on_cudnn(gpu, calls, dtype, masks):
    with rm.autocast(dtype):
        assert_matches_cpu(draw(depth=64, value_depth=64), 2e-2, **MASKS[masks])
    assert calls == ["cudnn", "cudnn"]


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
def test_one_query_in_16_bits(gpu):
    """cuDNN may take the forward pass and refuse the backward one."""
    with rm.autocast("bfloat16"):
        assert_matches_cpu(draw(1, 9), 2e-2)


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


def test_nan_is_not_hidden(device):
    q, k, v, _ = draw(3, 3)
    k[0, 0, 1, 0] = np.nan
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
