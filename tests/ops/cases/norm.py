import numpy as np

import renomlike as rm

from . import Case


def node(*shape):
    return rm.Variable(np.ones(shape))


def with_params(layer, **params):
    """The layer with these values, of any kind, in place of its own."""
    for name, value in params.items():
        layer.params[name] = rm.Node(0)
        dict.__setitem__(layer.params, name, value)
    return layer


def channels_last(x):
    """The same values, with the channels fastest in memory."""
    moved = x.transpose(0, *range(2, x.ndim), 1)
    return moved.reshape(-1).reshape(moved.shape).transpose(0, -1, *range(1, x.ndim - 1))


def standardize(x, axes, epsilon=1e-5):
    if x.size == 0:
        return x
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def batch_norm(mode, layout=lambda x: x, inference=False):
    def op(x, w, b=None):
        layer = with_params(rm.BatchNormalize(mode=mode), w=w, b=b)
        layer._mov_mean, layer._mov_std = np.full(w.shape, 0.5), np.full(w.shape, 2)
        layer.inference = inference
        return layer(layout(x))

    return op


def per_channel(x, w, b=0):
    return standardize(x, (0, *range(2, x.ndim))) * w + b


def fixed(x, w, b=0):
    return (x - 0.5) / np.sqrt(2 + 1e-5) * w + b


def residual_block(x, w, b, skip):
    norm = batch_norm("feature")
    x, skip = channels_last(x), channels_last(skip)
    return rm.relu(norm(rm.relu(norm(x + b, w, b)) * skip, w, b) + skip)


def residual_block_reference(x, w, b, skip):
    return np.maximum(per_channel(np.maximum(per_channel(x, w, b), 0) * skip, w, b) + skip, 0)


def group_reference(x, w, b):
    grouped = x.reshape(len(x), 2, np.prod(x.shape[1:]) // 2)
    return standardize(grouped, 2).reshape(x.shape) * w + b


def layer_normalize_reference(x, gain, bias):
    axes = tuple(range(1, x.ndim))
    return gain * (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-5) + bias


def pre_norm(x, y, w, b):
    total = x + y
    return total + rm.layer_norm(total, w, b)


def maps(*shape):
    weight = (1, shape[1], *[1] * (len(shape) - 2))
    return [shape, weight, weight]


def rows(*shape):
    return [shape, shape[-1:], shape[-1:]]


# Training rows make new running statistics on each call, so test_norm.py captures batch norm.
CASES = [
    Case(
        batch_norm("activation"),
        lambda x, w, b=0: standardize(x, 0) * w + b,
        [[(5, 3), (1, 3)], [(4, 2, 3, 2), (1, 2, 3, 2), (1, 2, 3, 2)]],
        "batch_norm_activation",
        captures=False,
        errors=[
            (lambda: rm.BatchNormalize()(node(1, 3)), ValueError, r"\(1, 3\).*more than one"),
            (lambda: rm.BatchNormalize((4,))(node(2, 3)), ValueError, r"\(2, 3\).*\(1, 4\)"),
            (lambda: rm.BatchNormalize(momentum=2), ValueError, "momentum"),
            (lambda: rm.BatchNormalize(epsilon=-1), ValueError, "epsilon"),
        ],
    ),
    Case(
        batch_norm("feature"),
        per_channel,
        [maps(0, 2, 4, 4), maps(3, 2, 5), maps(2, 3, 2, 3, 2)],
        "batch_norm_feature",
        captures=False,
    ),
    Case(
        batch_norm("feature", channels_last),
        per_channel,
        [maps(2, 3, 5)[:2], maps(3, 8, 4, 5)],
        "batch_norm_channels_last",
        captures=False,
    ),
    Case(
        residual_block,
        residual_block_reference,
        [[*maps(3, 8, 2, 2), (3, 8, 2, 2)]],
        "batch_norm_residual",
        captures=False,
    ),
    Case(
        batch_norm("activation", inference=True),
        fixed,
        [[(1, 3), (1, 3)], [(2, 2, 4), (1, 2, 4), (1, 2, 4)]],
        "batch_norm_inference",
    ),
    Case(
        batch_norm("feature", channels_last, inference=True),
        fixed,
        [maps(2, 8, 3, 2)],
        "batch_norm_inference_channels_last",
    ),
    Case(
        rm.layer_norm,
        lambda x, w=1, b=0: standardize(x, -1) * w + b,
        [(5,), rows(0, 3), rows(2, 5, 24)],
        errors=[
            (lambda: rm.layer_norm(node(2, 3), node(2)), ValueError, r"\(2, 3\) but w is \(2,\)"),
            (lambda: rm.layer_norm(node()), ValueError, r"layer_norm.*\(\)"),
            (lambda: rm.layer_norm(node(2), epsilon="1"), ValueError, "epsilon"),
            (lambda: rm.layer_norm(node(2), epsilon=node()), TypeError, "no gradient"),
        ],
    ),
    Case(
        pre_norm,
        lambda x, y, w, b: x + y + standardize(x + y, -1) * w + b,
        [[(3, 24), *rows(3, 24)]],
        "layer_norm_residual",
    ),
    Case(
        rm.rms_norm,
        lambda x, w: x * w / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
        [rows(2, 5, 24)[:2]],
    ),
    Case(
        lambda x, gain, bias: with_params(rm.LayerNormalize(), gain=gain, bias=bias)(x),
        layer_normalize_reference,
        [rows(2, 4), [(2, 3, 2, 2), (3, 2, 2), (3, 2, 2)]],
        "layer_normalize",
    ),
    Case(
        lambda x, w, b: rm.group_normalize(x, w, b, 2, 1e-5),
        group_reference,
        [maps(0, 4, 2, 3), maps(2, 4, 2, 3)],
        "group_normalize",
        errors=[
            (lambda: rm.GroupNormalize(group=4)(node(1, 6, 2, 2)), ValueError, "6 channels into 4"),
            (lambda: rm.group_normalize(node(1, 2, 2), node(2), None), ValueError, r"\(1, 2, 1\)"),
        ],
    ),
    Case(
        lambda x, w, gain, b: with_params(rm.WeightNormalize(4), w=w, gain=gain, bias=b)(x),
        lambda x, w, gain, b: x @ (gain * w / np.linalg.norm(w)) + b,
        [[(2, 3), (3, 4), (1, 4), (1, 4)]],
        "weight_normalize",
    ),
    Case(
        rm.l2_norm,
        lambda x, w: w * x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-5),
        [[(2, 3, 2, 4), (3, 1, 1)]],
        errors=[(lambda: rm.l2_norm(node(1, 3, 2, 2), node(3)), ValueError, r"\(3, 1, 1\)")],
    ),
]
