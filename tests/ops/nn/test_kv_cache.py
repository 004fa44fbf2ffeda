"""Decoding step by step gives what one pass over the whole sequence gives."""

import numpy as np
import pytest

import renomlike as rm

from ...helpers import assert_close
from ..cases.attention import reference, turned


@pytest.mark.parametrize("window", [None, 3])
def test_pieces_of_any_length_continue_the_sequence(device, window):
    q, (k, v) = np.random.randn(2, 4, 9, 8), np.random.randn(2, 2, 2, 9, 8)
    mask = (np.arange(12) >= [[0], [2]])[:, None, None]
    expected, cache = (
        reference(q, k, v, causal=True, mask=mask[..., :9], window=window),
        rm.KVCache(12),
    )
    for _ in range(2):
        for steps in slice(0, 4), slice(4, 5), slice(5, 8), slice(8, 9):
            parts = (x[:, :, steps] for x in (q, k, v))
            y = rm.attention(*parts, causal="end", mask=mask, window=window, cache=cache)
            assert_close(y, expected[:, :, steps])
        assert np.asarray(cache.length) == 9
        cache.reset()


@pytest.mark.parametrize(
    ("samples", "heads", "keys", "depth", "value_depth"),
    [(1, 2, 1300, 64, 64), (1, 3, 300, 128, 40), (50, 4, 70, 32, 32), (2, 1, 9, 8, 200)],
)
def test_one_step_after_a_long_prompt(device, samples, heads, keys, depth, value_depth):
    q, k, v = (np.random.randn(samples, heads, keys, n) for n in (depth, depth, value_depth))
    cache = rm.KVCache(keys + 5)
    rm.attention(q[:, :, :1], k[:, :, :-1], v[:, :, :-1], cache=cache)
    y = rm.attention(q[:, :, -1:], k[:, :, -1:], v[:, :, -1:], cache=cache)
    assert_close(y, reference(q[:, :, -1:], k, v))


def test_a_captured_layer_decodes(device):
    layer = rm.MultiHeadAttention(4, causal=True, kv_heads=2, rotary=100, ignore_bias=True)
    x, cache = np.random.randn(2, 7, 32), rm.KVCache(7)
    whole, weights = layer(x), {name: w.as_ndarray() for name, w in layer.params.items()}
    q, k, v = np.split((x @ weights["w"]).reshape(2, 7, 8, 8).swapaxes(1, 2), [4, 6], 1)
    q, k = (turned(part, [np.arange(7)], 100 ** -(np.arange(4) / 4)) for part in (q, k))
    expected = reference(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape) @ weights["wo"]
    assert_close(whole, expected)
    step = rm.capture(lambda new: layer(new, cache=cache))
    for t in range(7):
        assert_close(step(x[:, t : t + 1]), expected[:, t : t + 1])


def test_the_layer_drops_weights_only_in_training():
    layer, x = rm.MultiHeadAttention(2, dropout=0.5), np.random.randn(1, 5, 8)
    assert not np.array_equal(layer(x), layer(x))
    layer.set_models(inference=True)
    assert np.array_equal(layer(x), layer(x))


def test_a_full_cache_says_so_and_keeps_what_it_holds(device):
    x, cache = np.ones((1, 1, 2, 4)), rm.KVCache(3)
    rm.attention(x, x, x, cache=cache)
    with pytest.raises(IndexError, match="3"):
        rm.attention(x, x, x, cache=cache).as_ndarray()
    assert np.asarray(cache.length) == 2


def test_what_a_cache_cannot_do_is_refused():
    x, cache = np.ones((1, 1, 2, 4)), rm.KVCache(9)
    with pytest.raises(TypeError, match="history"):
        rm.attention(x, rm.Variable(x), x, cache=cache)
    rm.attention(x, x, x, cache=cache)
    with pytest.raises(ValueError, match="new KVCache"):
        rm.attention(*np.ones((3, 2, 1, 2, 4)), cache=cache)
    with pytest.raises(ValueError, match="size"):
        rm.KVCache(0)
