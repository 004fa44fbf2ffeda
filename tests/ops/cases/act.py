import math

import numpy as np

import renomlike as rm
from renomlike.cuda import runtime
from renomlike.ops.nn.random import Masked, Reparameterized

from . import Case, between, normal

PLAIN = [(0, 3), (), (2, 4)]
PAIRS = [[(0, 3), (0, 3)], [(4, 2), (4, 2)]]
NOISE = np.linspace(-2, 2, 8).reshape(2, 4)
IDS = np.array([[2, 0, 2], [2, 4, 2]])
erf = np.vectorize(math.erf, otypes=[float])
ones = np.ones


def wide(rng, shape):
    return 4 * rng.standard_normal(shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


def batch(x):
    return max(len(x), 1)


def labels_for(x):
    shape = x.shape[:1] + x.shape[2:]
    return np.arange(math.prod(shape)).reshape(shape) * 7 % x.shape[1]


def label_losses(x, smoothing=0.0, ignore=None):
    labels, classes = labels_for(x), x.shape[1]
    targets = np.moveaxis(np.eye(classes)[labels], -1, 1) * (1 - smoothing) + smoothing / classes
    kept = labels != ignore
    samples = len(x) * kept.mean() if len(x) else 1
    return -(targets * np.log(softmax(x))).sum(1) * kept / samples


def masked(x):
    mask = NOISE > -1
    return Masked.apply(x, mask=runtime.upload(mask) if runtime.active else mask, scale=2.0)


def activation(op, ref, **more):
    return Case(op, ref, PLAIN, draw=wide, limits=True, **more)


CASES = [
    activation(rm.sigmoid, sigmoid),
    activation(rm.relu6, lambda x: np.clip(x, 0, 6)),
    activation(rm.hard_sigmoid, lambda x: np.clip(0.2 * x + 0.5, 0, 1)),
    activation(rm.hard_tanh, lambda x: np.clip(x, -1, 1)),
    activation(
        lambda x: rm.clipped_relu(x, 2),
        lambda x: np.clip(x, 0, 2),
        name="clipped_relu",
        errors=[(lambda: rm.clipped_relu(ones(2), -1), ValueError, "ceiling.*-1")],
    ),
    activation(rm.leaky_relu, lambda x: np.maximum(x, 0.01 * x)),
    activation(rm.elu, lambda x: elu(x, 0.01)),
    activation(rm.selu, lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    activation(rm.softplus, lambda x: np.logaddexp(0, x)),
    activation(rm.softsign, lambda x: x / (1 + np.abs(x))),
    activation(rm.mish, lambda x: x * np.tanh(np.logaddexp(0, x))),
    activation(
        rm.gelu,
        lambda x: x * (1 + erf(x / 2**0.5)) / 2,
        errors=[(lambda: rm.gelu(ones(2), "none"), TypeError, "True or False")],
    ),
    activation(
        lambda x: rm.gelu(x, approximate=True),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
        name="gelu_approximate",
    ),
    Case(rm.swish, lambda x, beta: x * sigmoid(beta * x), [[(2, 4), (2, 4)]]),
    Case(rm.elu, elu, [[(2, 4), (2, 4)]], "elu_with_learnt_alpha"),
    Case(
        rm.prelu,
        lambda x, w: np.where(x > 0, x, (x.swapaxes(1, -1) * w).swapaxes(1, -1)),
        [[(2, 4), (1,)], [(2, 4, 3), (4,)]],
        errors=[(lambda: rm.prelu(ones((2, 3)), ones(2)), ValueError, r"\(2, 3\).*\(2,\)")],
    ),
    Case(
        lambda x: rm.maxout(x, 2, axis=-1),
        lambda x: np.maximum(x[..., 0:4:2], x[..., 1:4:2]),
        [(2, 3, 5)],
        "maxout",
        errors=[(lambda: rm.maxout(ones((2, 3)), 4), ValueError, r"maxout.*4.*\(2, 3\)")],
    ),
    Case(
        rm.softmax,
        softmax,
        [(0, 4), (2, 4), (2, 3, 2, 2)],
        errors=[(lambda: rm.softmax(ones(3)), ValueError, r"softmax.*\(3,\).*axis=-1")],
        limits=True,
    ),
    Case(lambda x: rm.softmax(x.T, -1), lambda x: softmax(x.T, -1), [(4, 2, 3)], "softmax_last"),
    Case(rm.log_softmax, lambda x: np.log(softmax(x)), [(0, 4), (2, 4)], limits=True),
    Case(rm.logsumexp, lambda x: np.log(np.exp(x).sum()), [(), (2, 300)], limits=True),
    Case(
        lambda x: rm.logsumexp(x, (0, -1), keepdims=True),
        lambda x: np.log(np.exp(x).sum((0, -1), keepdims=True)),
        [(2, 0, 4), (2, 3, 4)],
        "logsumexp_axes",
        limits=True,
    ),
    Case(
        rm.mse,
        lambda x, t: ((x - t) ** 2).sum() / 2 / batch(x),
        PAIRS,
        errors=[(lambda: rm.mse([[1], [5]], [1, 5]), ValueError, r"\(2, 1\).*\(2,\)")],
    ),
    Case(
        lambda x, t: rm.cmse(x, t, 1e6, reduce_sum=False),
        lambda x, t: (x - t) ** 2 / 2 / batch(x),
        PAIRS,
        "clipped_mean_squared_error",
        errors=[(lambda: rm.cmse(ones(2), ones(2), (1, 0)), ValueError, r"clip.*\(1, 0\)")],
    ),
    Case(
        rm.smoothed_l1,
        lambda x, t: np.where(abs(x - t) < 1, (x - t) ** 2 / 2, abs(x - t) - 0.5).sum() / batch(x),
        PAIRS,
        errors=[(lambda: rm.smoothed_l1(ones(2), ones(2), -1), ValueError, "delta.*-1")],
    ),
    Case(
        rm.sgce,
        lambda x, t: -(t * np.log(sigmoid(x)) + (1 - t) * np.log(sigmoid(-x))).sum() / batch(x),
        PAIRS,
        draw=[normal, between(0, 1)],
        limits=True,
    ),
    Case(rm.cross_entropy, lambda x, t: -(t * np.log(x + 1e-8)).sum(), PAIRS, draw=between(0.1, 1)),
    Case(
        rm.smce,
        lambda x, t: -(t * np.log(softmax(x))).sum() / batch(x),
        PAIRS,
        errors=[
            (lambda: rm.smce(ones((2, 3)), ones((2, 1))), ValueError, r"\(2, 3\).*\(2, 1\)"),
            (lambda: rm.smce(ones(3), ones(3)), ValueError, r"\(3,\).*classes"),
            (lambda: rm.smce(ones((1, 3)), [3]), IndexError, "index 3"),
            (lambda: rm.smce(ones((1, 3)), [-1]), IndexError, "index -1"),
            (lambda: rm.smce(ones((1, 3)), [0.5]), ValueError, "whole numbers"),
            (lambda: rm.smce(ones((1, 3)), [0], label_smoothing=2), ValueError, "smoothing.*2"),
            (lambda: rm.smce(ones((1, 3)), ones((1, 3)), ignore_label=0), ValueError, "labels"),
        ],
    ),
    Case(
        lambda x, t: rm.smce(x, t, False, label_smoothing=0.3),
        lambda x, t: -(0.7 * t + 0.1) * np.log(softmax(x)) / len(x),
        [[(2, 3, 4), (2, 3, 4)]],
        "smce_smoothed_unreduced",
        limits=True,
    ),
    Case(
        lambda x: rm.smce(x, labels_for(x)),
        lambda x: label_losses(x).sum(),
        [(0, 4), (3, 808), (21, 8)],
        "smce_labels",
        limits=True,
    ),
    Case(
        lambda x: rm.smce(x, labels_for(x), False, label_smoothing=0.2, ignore_label=1),
        lambda x: label_losses(x, 0.2, 1),
        [(2, 3, 2, 2)],
        "smce_labels_smoothed_ignored",
        limits=True,
    ),
    Case(masked, lambda x: x * (NOISE > -1) * 2, [(2, 4)], "dropout_mask"),
    Case(
        lambda mean, log_variance: Reparameterized.apply(mean, log_variance, NOISE),
        lambda mean, log_variance: mean + np.sqrt(np.exp(log_variance)) * NOISE,
        [[(2, 4), (4,)]],
        "gaussian_noise",
        errors=[(lambda: rm.sample_gaussian(ones(2), ones(3)), ValueError, r"\(2,\).*\(3,\)")],
    ),
    Case(
        lambda w: rm.lookup(IDS, w),
        lambda w: w[IDS],
        [(5, 0), (5, 8)],
        "lookup",
        errors=[
            (lambda: rm.lookup([3], ones((3, 2))), IndexError, "lookup: index 3"),
            (lambda: rm.lookup([-1], ones((3, 2))), IndexError, "lookup: index -1"),
            (lambda: rm.lookup([0], ones(3)), ValueError, r"w is \(3,\)"),
        ],
    ),
    Case(
        lambda w: rm.embedding(IDS.reshape(6, 1) * 1.0, w),
        lambda w: w[IDS.ravel()],
        [(5, 3)],
        "embedding",
        errors=[(lambda: rm.embedding(IDS, ones((5, 2))), ValueError, r"\(2, 3\).*Lookup")],
    ),
    Case(
        lambda x: rm.select_item(x, IDS),
        lambda x: np.take_along_axis(x, IDS[..., None], -1)[..., 0],
        [(2, 3, 5)],
        "select_item",
        errors=[
            (lambda: rm.select_item(ones((2, 3)), [0]), ValueError, r"\(2, 3\).*\(1,\)"),
            (lambda: rm.select_item(ones((2, 3)), [3, 0]), IndexError, "index 3"),
        ],
    ),
]
