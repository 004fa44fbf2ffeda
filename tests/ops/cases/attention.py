import numpy as np

import renomlike as rm
from renomlike.ops.linalg.low_rank import AddLowRank
from renomlike.ops.nn.attention import packed_attention

from . import Case

MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], bool)
CROSS = [(2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)]
GROUPED = [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 4)]
SCALES = np.array([[[2, 2, 2, 0, 0]], [[0, 0, 0, 0.5, 0.5]]])
POSITIONS = np.array([[0, 1], [7, 3]])


def reference(q, k, v, bias=0, causal=False, lengths=None, mask=True, scale=None, window=None):
    """One query at a time, over the list of keys that it sees."""
    y = np.zeros((*q.shape[:3], v.shape[3]))
    mask, bias = (np.broadcast_to(x, (*q.shape[:3], k.shape[2])) for x in (mask, bias))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    for n, h, i in np.ndindex(q.shape[:3]):
        seen = np.flatnonzero(mask[n, h, i])
        length = k.shape[2] if lengths is None else lengths[n]
        own = i + length - q.shape[2] if causal == "end" else i
        seen = seen[seen <= own] if causal else seen
        seen = seen[seen > own - window] if window else seen
        seen = seen[seen < length]
        if len(seen):
            scores = (
                k[n, h, seen] @ q[n, h, i] * (scale or q.shape[3] ** -0.5) + bias[n, h, i, seen]
            )
            weights = np.exp(scores - scores.max())
            y[n, h, i] = weights @ v[n, h, seen] / weights.sum()
    return y


def turned(x, positions, frequencies, interleaved=False):
    """Each pair as a complex number."""
    y, count = x.copy(), len(frequencies)
    for i, frequency in enumerate(frequencies):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + count)
        z = (x[..., a] + 1j * x[..., b]) * np.exp(1j * frequency * np.array(positions))[:, None]
        y[..., a], y[..., b] = z.real, z.imag
    return y


def row(name, shapes, errors=(), **options):
    return Case(
        lambda q, k, v, bias=None: rm.attention(q, k, v, bias=bias, **options),
        lambda *qkv: reference(*qkv, **options),
        shapes,
        name,
        errors=list(errors),
    )


def layer(x, w, b, memory=None, **options):
    model = rm.MultiHeadAttention(2, causal=True)
    # Plain attributes, so that the weights may be any kind of input.
    model.__dict__["_params"] = {"w": w, "b": b, "wo": np.eye(16)[::-1]}
    return model.forward(x, memory, **options)


def layer_reference(x, w, b, memory=None, **options):
    sources = [x, *[x if memory is None else memory] * 2]
    parts = [
        (source @ w + b)[..., 16 * i : 16 * (i + 1)].reshape(*source.shape[:2], 2, 8)
        for i, source in enumerate(sources)
    ]
    y = reference(*[part.swapaxes(1, 2) for part in parts], causal=True, **options)
    return y.swapaxes(1, 2).reshape(x.shape)[..., ::-1]


def packed(qkv):
    options = {"frequencies": (1.0, 0.3), "positions": POSITIONS, "causal": True}
    return packed_attention(rm.reshape(qkv, np.shape(qkv)), heads=(4, 2), **options)


def packed_reference(qkv):
    q, k, v = np.split(qkv.reshape(2, 2, 8, -1).swapaxes(1, 2), [4, 6], 1)
    y = reference(*(turned(x, POSITIONS, (1.0, 0.3)) for x in (q, k)), v, causal=True)
    return y.swapaxes(1, 2).reshape(2, 2, -1)


def low_rank_reference(y, x, a, b):
    return y + np.concatenate([2 * x @ a[:, :2] @ b[:, :3], 0.5 * x @ a[:, 2:] @ b[:, 3:]], -1)


def small(rng, shape):
    return 0.4 * rng.standard_normal(shape)


def refused(**options):
    return lambda: rm.attention(*map(np.ones, CROSS), **options)


def multi_head(*shapes):
    return lambda: rm.MultiHeadAttention(2)(*map(np.ones, shapes))


CASES = [
    row(
        "attention",
        [
            [(0, 2, 3, 4)] * 3,
            [(1, 1, 2, 4), (1, 1, 0, 4), (1, 1, 0, 4)],
            [(1, 2, 2, 3), (1, 2, 1, 3), (1, 2, 1, 5)],
            CROSS,
        ],
        [
            (lambda: rm.attention(*np.ones((3, 2, 4, 8))), ValueError, r"attention.*\(2, 4, 8\)"),
            (refused(mask=np.ones((2, 5), bool)), ValueError, r"mask is \(2, 5\)"),
            (refused(mask=np.zeros((3, 5))), TypeError, "boolean.*float64"),
            (refused(lengths=[1, 2, 3]), ValueError, r"lengths is \(3,\)"),
            (refused(lengths=[1, 6]), IndexError, "lengths.*6"),
            (refused(lengths=[1, -1]), IndexError, "lengths.*-1"),
            (refused(scale=np.nan), ValueError, "scale"),
            (refused(causal=MASK), TypeError, "causal"),
            (refused(window=2), ValueError, "window.*needs causal"),
            (refused(bias=np.ones(4)), ValueError, r"bias is \(4,\)"),
            (refused(bias=MASK), TypeError, "mask="),
            (refused(dropout=2), ValueError, "dropout"),
        ],
    ),
    row("attention_causal", [CROSS], causal=True, scale=0.5),
    row("attention_lengths", [CROSS], lengths=[0, 4]),
    row("attention_all_masks", [CROSS], causal=True, lengths=[5, 2], mask=MASK),
    row("attention_end", [GROUPED], causal="end", lengths=[2, 5], window=2),
    row("attention_bias", [[*CROSS, (5,)], [*GROUPED, (4, 3, 5)]], mask=MASK),
    Case(
        lambda x: rm.rotary(x, POSITIONS, base=50),
        lambda x: turned(x, POSITIONS, 50 ** -(np.arange(4) / 4)),
        [(2, 3, 2, 8)],
        "rotary",
        errors=[
            (lambda: rm.rotary(np.ones((1, 1, 2, 3))), ValueError, "D even"),
            (lambda: rm.rotary(np.ones((1, 1, 2, 4)), [1]), ValueError, r"positions is \(1,\)"),
            (lambda: rm.rotary(np.ones((1, 1, 2, 2)), frequencies=[1, 2]), ValueError, "2 freq"),
        ],
    ),
    Case(
        lambda x: rm.rotary(x, frequencies=[1.0, 0.3], interleaved=True),
        lambda x: turned(x, [np.arange(3)], [1.0, 0.3], interleaved=True),
        [(0, 1, 3, 4), (2, 2, 3, 6)],
        "rotary_interleaved_in_part",
    ),
    Case(packed, packed_reference, [(2, 2, 64)], "attention_packed_rotary"),
    Case(
        lambda *inputs: AddLowRank(*inputs, SCALES),
        low_rank_reference,
        [[(2, 3, 5), (2, 3, 6), (6, 4), (2, 5)]],
        "add_low_rank",
    ),
    Case(
        layer,
        layer_reference,
        [
            [(0, 3, 16), (16, 48), (1, 48)],
            [(2, 3, 16), (16, 48), (1, 48), (2, 4, 16)],
            [(2, 3, 16), (16, 48), (1, 48)],
        ],
        "attention_multi_head",
        draw=small,
        errors=[
            (multi_head((2, 3, 5)), ValueError, "2 heads do not divide the width 5"),
            (multi_head((3, 4)), ValueError, r"x is \(3, 4\)"),
            (multi_head((2, 3, 4), (2, 3, 6)), ValueError, r"memory is \(2, 3, 6\)"),
            (lambda: rm.MultiHeadAttention(0), ValueError, "heads"),
        ],
    ),
    Case(
        lambda *inputs: layer(*inputs, lengths=[2, 0]),
        lambda *inputs: layer_reference(*inputs, lengths=[2, 0]),
        [[(2, 3, 16), (16, 48), (1, 48)]],
        "attention_multi_head_lengths",
        draw=small,
    ),
]
