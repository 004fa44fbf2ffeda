"""Scaled dot-product attention: its arguments, and the cache of keys and values."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.checks import is_count, is_within
from ...base.layout import Shape
from ...base.types import Array
from ...base.weighting import Causal, Weighting
from ...core import Node, dispatch
from ...core.interception import interceptable
from ...core.node import as_constant
from ...cuda import arrays, random, runtime
from ...cuda.gpuvalue import GPUValue, get_gpu
from ...cuda.kernels import attention as fused
from ...cuda.kernels import decoding
from ...cuda.lowering import fusion
from ..array.shape import reshape
from ..ids import as_ids
from ..math.arithmetic import as_node
from ..operands import is_stand_in, shape_of
from .attention_ops import Attention, Heads, PackedAttention, merge_heads, unpack
from .random import checked_ratio
from .rotary import rotary_packed


class KVCache:
    """The keys and values of the steps so far, for one layer's `attention` while decoding.

    Its memory is made once, on first use. On the GPU its length is on the device too, so a step
    that appends to it can be captured. It holds no history.

    Args:
        size: How many steps it can hold. One more is an IndexError; on the GPU, at the next read on
            the host.

    Example:
        >>> cache, x = rm.KVCache(8), np.ones((1, 2, 3, 4))
        >>> _ = rm.attention(x, x, x, causal="end", cache=cache)
        >>> new = x[:, :, :1]
        >>> rm.attention(new, new, new, causal="end", cache=cache).shape, int(cache.length)
        ((1, 2, 1, 4), 4)
    """

    def __init__(self, size: int) -> None:
        if not is_count(size):
            raise ValueError(f"KVCache: size must be a whole number of steps from 1, not {size!r}")
        self.size = int(size)
        self._held: tuple[Node, ...] = ()
        self._lengths = np.zeros(1, np.int32)  # The same for each sample, as attention takes them.

    @property
    def length(self) -> int | GPUValue:
        """How many steps it holds. On the GPU this is a 0-d `GPUValue`, so that nothing waits."""
        if runtime.on_device(self._lengths):
            return GPUValue._wrap(self._lengths[0].astype(np.int64))
        return int(self._lengths[0])

    def reset(self) -> None:
        """Forget all steps. The memory stays, and so do the graphs that were captured with it."""
        self._lengths.fill(0)

    def _append(self, k: Node, v: Node) -> tuple[Node, Node, Array]:
        """All keys, all values, and how many of each sample's there are."""
        on_gpu = runtime.active
        wanted = [(*x.shape[:2], self.size, x.shape[3]) for x in (k, v)]
        if not self._held:
            dtype = Attention._dtype_for((k, v), on_gpu)
            layouts = *((shape, dtype) for shape in wanted), ((max(len(k), 1),), np.dtype(np.int32))
            # A cache from outside has met the step's plain run. Each replay clears one from inside.
            *held, self._lengths = [arrays.zeros(*each, on_gpu) for each in layouts]
            self._held = tuple(map(as_constant, held))
        keys, values = self._held
        if [keys.shape, values.shape] != wanted or runtime.on_device(self._lengths) != on_gpu:
            raise ValueError(
                f"attention: k and v are {k.shape} and {v.shape}, but the cache holds {keys.shape} "
                f"and {values.shape} on the {'GPU' if keys._host is None else 'CPU'}; use a new "
                "KVCache for each layer, batch size and device"
            )
        if on_gpu:
            new = [fusion.force(fusion.cast(x._device_value(), keys.dtype)) for x in (k, v)]
            old = [fusion.force(x._device_value()) for x in self._held]
            decoding.append(new[0], new[1], old[0], old[1], self._lengths)
            return keys, values, self._lengths
        start, stop = self._lengths[0], self._lengths[0] + k.shape[2]
        if stop > self.size:
            raise IndexError(
                f"attention: the cache holds {start} of {self.size} steps and has no room for "
                f"{k.shape[2]} more; make a larger KVCache, or reset() it"
            )
        for target, source in zip(self._held, (k, v), strict=True):
            target._host[:, :, start:stop] = source._host_value()
        self._lengths += k.shape[2]
        return keys, values, self._lengths


def _check_broadcast(name: str, shape: Shape, scores: Shape) -> Shape:
    """The shape with four axes."""
    if arrays.broadcast_axes(shape, scores) is None:
        raise ValueError(
            f"attention: {name} is {shape} but must broadcast to (N, heads, T, S) = {scores}; "
            f"for one row per sample pass {name}[:, None, None, :]"
        )
    return (1,) * (4 - len(shape)) + shape


def _as_mask(mask: ArrayLike | GPUValue, scores: Shape) -> Array:
    """Four-axis booleans on the active device, which nobody else can change."""
    if is_stand_in(mask):
        mask = get_gpu(mask).astype(bool)
    given: Any = mask._array if isinstance(mask, GPUValue) else np.asarray(mask)
    given = mask if hasattr(mask, "traced") else given  # ONNX export follows it into the op.
    # As booleans, an additive mask of 0 and -10000 would mean its opposite.
    negative = given.dtype.kind == "i" and not runtime.on_device(given) and (given < 0).any()
    if negative or given.dtype.kind not in "biu":
        found = "negative numbers" if negative else given.dtype
        raise TypeError(
            f"attention: mask must be boolean, true where a key is seen, not {found}; "
            "for an additive mask pass mask == 0, or pass it as bias="
        )
    shape = _check_broadcast("mask", given.shape, scores)
    fixed = isinstance(mask, GPUValue) and mask._read_only
    return arrays.to_device(given.astype(bool, copy=not fixed).reshape(shape), runtime.active)


def as_bias(bias: ArrayLike | None, scores: Shape) -> ArrayLike | None:
    """The bias with four axes."""
    if bias is None:
        return None
    if getattr(bias, "dtype", None) == np.bool_:
        raise TypeError("attention: bias is boolean but is added to the scores; pass it as mask=")
    shape = _check_broadcast("bias", shape_of(bias), scores)
    return bias if shape == shape_of(bias) else reshape(bias, shape)


def checked_causal(name: str, causal: Any, window: Any) -> Causal:
    if not (isinstance(causal, bool | np.bool_) or (isinstance(causal, str) and causal == "end")):
        raise TypeError(
            f'{name}: causal must be True, False or "end", not {causal!r}; or use mask='
        )
    if window is not None and not (causal and is_count(window)):
        raise ValueError(
            f"{name}: window is {window!r} and causal is {causal!r}, but a window is a whole "
            "number of keys from 1, and needs causal; for one on both sides use mask="
        )
    return "end" if causal == "end" else bool(causal)


def weighting(
    scores: Shape,
    depth: int,
    causal: Causal = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    window: int | None = None,
) -> Weighting:
    """Check the options for scores of this shape."""
    causal = checked_causal("attention", causal, window)
    dropout = checked_ratio("attention", dropout)
    if scale is None:
        scale = 1 / math.sqrt(max(depth, 1))
    elif not is_within(scale, -math.inf):
        raise ValueError(f"attention: scale must be a finite number or None, not {scale!r}")
    counts = seed = None
    if lengths is not None:
        if shape_of(lengths) != scores[:1]:
            raise ValueError(
                f"attention: lengths is {shape_of(lengths)} but needs one number for each of the "
                f"{scores[0]} samples; pass a boolean array as mask="
            )
        counts = as_ids("attention: lengths", lengths, scores[3] + 1)
        if runtime.active:
            counts = fused.checked_lengths(counts, scores[3])
    elif causal == "end" and scores[2] == scores[3]:
        causal = True
    if dropout and runtime.active:
        seed = fusion.force(random.uniform((1,))).view(np.uint32)
    elif dropout:
        seed = np.random.randint(2**32, size=1, dtype=np.uint32)
    window = None if window is None or window >= max(scores[2:]) else int(window)
    seen = None if mask is None else _as_mask(mask, scores)
    return Weighting(float(scale), causal, window, counts, seen, dropout, seed)


@interceptable
def packed_attention(
    qkv: Node,
    *,
    heads: Heads,
    frequencies: tuple[float, ...] | None = None,
    positions: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    cache: KVCache | None = None,
    **options: Any,
) -> Node:
    """`attention` from one projection, which has the heads of q, k and v side by side.

    With ``frequencies``, `rotary` turns the queries and the keys first.
    """
    if frequencies is not None:
        qkv = rotary_packed(qkv, heads, positions, frequencies)
    if cache is not None:
        y = attention(*unpack(qkv, heads), bias=bias, cache=cache, **options)
        return as_node(merge_heads(y))
    samples, steps, width = qkv.shape
    scores = samples, heads[0], steps, steps
    how = weighting(scores, width // (heads[0] + 2 * heads[1]), **options)
    return PackedAttention.apply(qkv, as_bias(bias, scores), heads=heads, how=how)


@interceptable
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: Causal = False,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    bias: ArrayLike | None = None,
    dropout: float = 0.0,
    window: int | None = None,
    cache: KVCache | None = None,
) -> Node:
    """Scaled dot-product attention: ``softmax(scale * q @ k.T + bias) @ v`` for each head.

    A query sees the keys that every given mask allows. One that sees none gives zeros.

    Args:
        q: Queries, (N, heads, T, D).
        k: Keys, (N, kv_heads, S, D). Each head serves ``heads / kv_heads`` neighbouring ones of q.
        v: Values, (N, kv_heads, S, E).
        causal: A query sees only the keys up to its own position. With True, query i stands at
            key i. With ``"end"``, the last query stands at the last key that is not padding.
        lengths: (N,) whole numbers. The keys of sample n from ``lengths[n]`` on are padding.
        mask: Booleans that broadcast to (N, heads, T, S), true where a query may see a key.
        scale: By default ``1 / sqrt(D)``.
        bias: Broadcasts to (N, heads, T, S). It takes gradients.
        dropout: The share of the weights to drop. Pass 0 at inference.
        window: A causal query sees only this many keys, its own included.
        cache: Append k and v to this, and attend to all that it holds. S is then its size, and
            ``causal=True`` means ``"end"``.

    Returns:
        (N, heads, T, E).

    Example:
        >>> q = np.zeros((1, 1, 3, 4))
        >>> v = np.array([2, 4, 9]).reshape(1, 1, 3, 1)
        >>> rm.attention(q, q, v, causal=True).as_ndarray().ravel()
        array([2., 3., 5.], dtype=float32)
    """
    a, b, c = shape_of(q), shape_of(k), shape_of(v)
    fits = len(a) == len(b) == len(c) == 4 and a[::3] == b[::3] and b[:3] == c[:3]
    if not (fits and (a[1] == b[1] or 0 < b[1] < a[1] and a[1] % b[1] == 0)):
        raise ValueError(
            f"attention: q, k and v are {a}, {b} and {c} but must be (N, heads, T, D), "
            "(N, kv_heads, S, D) and (N, kv_heads, S, E), where kv_heads divides heads; for one "
            "head pass x[:, None]"
        )
    scores = (*a[:3], b[2] if cache is None else cache.size)
    how = weighting(scores, a[3], causal, lengths, mask, scale, dropout, window)
    bias = as_bias(bias, scores)
    if cache is not None:
        if lengths is not None:
            raise ValueError("attention: a cache has its own length; hide padding with mask=")
        if any(map(dispatch.would_lose_gradient, (q, k, v, bias))):
            raise TypeError(
                "attention: an input has history, which a cache cannot keep; decode outside "
                "train() or under rm.no_grad(), and train without a cache"
            )
        k, v, held = cache._append(as_node(k), as_node(v))
        how = how._replace(lengths=held, causal=how.causal and "end")
    return Attention.apply(q, k, v, bias, heads=(a[1], b[1]), how=how)
