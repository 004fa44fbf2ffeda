import numpy as np

import renomlike as rm

from . import Case

MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], bool)
CROSS = [(2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)]


def reference(q, k, v, causal=False, lengths=None, mask=True, scale=None):
    """One query at a time, over the list of keys that it sees."""
    y = np.zeros((*q.shape[:3], v.shape[3]))
    mask = np.broadcast_to(mask, (*q.shape[:3], k.shape[2]))
    for n, h, i in np.ndindex(q.shape[:3]):
        seen = np.flatnonzero(mask[n, h, i])
        seen = seen[seen <= i] if causal else seen
        seen = seen if lengths is None else seen[seen < lengths[n]]
        if len(seen):
            scores = k[n, h, seen] @ q[n, h, i] * (scale or q.shape[3] ** -0.5)
            weights = np.exp(scores - scores.max())
            y[n, h, i] = weights @ v[n, h, seen] / weights.sum()
    return y


def row(name, shapes, errors=(), **options):
    return Case(
        lambda *qkv: rm.attention(*qkv, **options),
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
        ],
    ),
    row("attention_causal", [CROSS], causal=True, scale=0.5),
    row("attention_lengths", [CROSS], lengths=[0, 4]),
    row("attention_all_masks", [CROSS], causal=True, lengths=[5, 2], mask=MASK),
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
