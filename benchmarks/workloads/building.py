"""What a workload is, and the layers that several of them share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

RATES = {"adam": 1e-4, "adamw": 1e-4, "momentum": 1e-3}
WORKLOADS = {}


class Builder:
    """Makes layers with weights from one seeded stream."""

    def __init__(self, nn):
        self.nn, self.rng = nn, np.random.default_rng(0)

    def normal(self, *shape, scale=1.0):
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def weight(self, *shape, gain=2.0):
        return self.normal(*shape, scale=math.sqrt(gain / math.prod(shape[1:])))

    def parameter(self, *shape, scale=1.0):
        return self.nn.parameter(self.normal(*shape, scale=scale))

    def dense(self, inputs, outputs, gain=2.0, bias=True):
        return self.nn.dense(self.weight(outputs, inputs, gain=gain), bias)

    def perceptron(self, *widths):
        layers = [self.dense(*pair) for pair in zip(widths, widths[1:], strict=False)]
        return self.nn.chain(*[step for layer in layers for step in (self.nn.relu, layer)][1:])

    def conv(self, inputs, outputs, kernel, stride=1, padding=0, bias=True, groups=1, gain=2.0):
        w = self.weight(outputs, inputs // groups, kernel, kernel, gain=gain)
        return self.nn.conv(w, stride, padding, bias, groups)

    def conv_norm(self, inputs, outputs, kernel, stride=1, groups=1):
        conv = self.conv(inputs, outputs, kernel, stride, kernel // 2, False, groups)
        return [conv, self.nn.batch_norm(outputs)]

    def classifier(self, *layers):
        """A model from inputs and labels to the loss."""
        nn = self.nn

        class Classifier(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.chain(*layers)

            def forward(self, x, labels):
                return nn.cross_entropy(self.body(x), labels)

        return Classifier()

    def transformer_block(self, width, heads, causal):
        nn, new = self.nn, self

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                weights = new.weight(3 * width, width, gain=1.0), new.weight(width, width, gain=0.2)
                attention = nn.self_attention(*weights, heads, causal)
                self.attend = nn.chain(nn.layer_norm(width), attention)
                up, down = new.dense(width, 4 * width), new.dense(4 * width, width, gain=0.2)
                self.feed = nn.chain(nn.layer_norm(width), up, nn.gelu, down)

            def forward(self, x):
                x = x + self.attend(x)
                return x + self.feed(x)

        return Block()


@dataclass
class Workload:
    """A model that turns a batch into a loss, and how it is trained.

    Attributes:
        architecture: ``(nn, new)`` gives the model.
        data: ``(rng, size)`` gives the batch, as a tuple of arrays.
        size: The batch size, or another measure of the problem.
        plain: Whether it is plain NumPy, and so also runs in JAX.
        late: Whether it was written after the library was tuned.
    """

    architecture: Callable
    data: Callable
    size: int
    optimizer: str = "adamw"
    precision: str = "tf32"
    plain: bool = False
    late: bool = False

    def model(self, nn):
        return self.architecture(nn, Builder(nn))

    def batch(self, size=None):
        arrays = self.data(np.random.default_rng(1), size or self.size)
        return [a.astype(np.float32) if a.dtype.kind == "f" else a for a in arrays]


def workload(*settings, **more):
    def enter(architecture):
        WORKLOADS[architecture.__name__] = Workload(architecture, *settings, **more)
        return architecture

    return enter


def labelled(shape, classes):
    return lambda rng, n: (rng.standard_normal((n, *shape)), rng.integers(0, classes, n))


def text(steps, words):
    return lambda rng, n: (rng.integers(0, words, (n, steps)), rng.integers(0, words, n * steps))
