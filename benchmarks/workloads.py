"""The seven reference workloads, each written once for both libraries.

``nn`` is ``ours`` or ``peer``: a module of thin adapters that build each library's own layers from
the same weights, which are given in PyTorch's layout.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


class Builder:
    """Makes layers with weights from one seeded stream."""

    def __init__(self, nn):
        self.nn, self.rng = nn, np.random.default_rng(0)

    def weight(self, *shape, gain=2.0):
        scale = math.sqrt(gain / math.prod(shape[1:]))
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def dense(self, inputs, outputs, gain=2.0):
        return self.nn.dense(self.weight(outputs, inputs, gain=gain))

    def conv(self, inputs, outputs, kernel, stride=1, padding=0, bias=True):
        return self.nn.conv(self.weight(outputs, inputs, kernel, kernel), stride, padding, bias)

    def conv_norm(self, inputs, outputs, kernel, stride=1):
        conv = self.conv(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return [conv, self.nn.batch_norm(outputs)]


def mlp(nn, new):
    return nn.chain(new.dense(784, 512), nn.relu, new.dense(512, 256), nn.relu, new.dense(256, 10))


def cnn(nn, new):
    def stage(inputs, outputs):
        return new.conv(inputs, outputs, 3, padding=1), nn.batch_norm(outputs), nn.relu

    return nn.chain(
        *(*stage(1, 32), nn.max_pool(2, 2), *stage(32, 64), nn.max_pool(2, 2), nn.flatten),
        *(new.dense(64 * 7 * 7, 128), nn.relu, new.dense(128, 10, gain=0.5)),
    )


def alexnet(nn, new):
    return nn.chain(
        *(new.conv(3, 64, 11, 4, 2), nn.relu, nn.lrn(), nn.max_pool(3, 2)),
        *(new.conv(64, 192, 5, 1, 2), nn.relu, nn.lrn(), nn.max_pool(3, 2)),
        *(new.conv(192, 384, 3, 1, 1), nn.relu, new.conv(384, 256, 3, 1, 1), nn.relu),
        *(new.conv(256, 256, 3, 1, 1), nn.relu, nn.max_pool(3, 2), nn.flatten),
        *(nn.dropout, new.dense(256 * 6 * 6, 4096), nn.relu),
        *(nn.dropout, new.dense(4096, 4096), nn.relu, new.dense(4096, 1000, gain=0.5)),
    )


def resnet(nn, new, stem, depths, bottleneck, classes):
    class Block(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.outputs = outputs = width * 4 if bottleneck else width
            if bottleneck:
                body = [*new.conv_norm(inputs, width, 1), nn.relu]
                body += [*new.conv_norm(width, width, 3, stride), nn.relu]
                body += new.conv_norm(width, outputs, 1)
            else:
                body = [*new.conv_norm(inputs, width, 3, stride), nn.relu]
                body += new.conv_norm(width, width, 3)
            self.body = nn.chain(*body)
            same = stride == 1 and inputs == outputs
            self.skip = None if same else nn.chain(*new.conv_norm(inputs, outputs, 1, stride))

        def forward(self, x):
            return nn.relu(self.body(x) + (x if self.skip is None else self.skip(x)))

    blocks, channels = [], 64
    for stage, depth in enumerate(depths):
        for position in range(depth):
            blocks.append(Block(channels, 64 << stage, 2 if stage and not position else 1))
            channels = blocks[-1].outputs
    return nn.chain(*stem, *blocks, nn.global_average, new.dense(channels, classes, gain=0.5))


def resnet18(nn, new):
    return resnet(nn, new, [*new.conv_norm(3, 64, 3), nn.relu], [2, 2, 2, 2], False, 10)


def resnet50(nn, new):
    stem = [*new.conv_norm(3, 64, 7, 2), nn.relu, nn.max_pool(3, 2, 1)]
    return resnet(nn, new, stem, [3, 4, 6, 3], True, 1000)


def lstm(nn, new, words=10_000, width=650):
    table = nn.lookup(new.weight(words, width, gain=width))
    layers = [[new.weight(4 * width, width, gain=1.0) for _ in "ih"] for _ in range(2)]
    return nn.chain(table, nn.lstm(layers), nn.rows, new.dense(width, words, gain=20.0))


def gpt(nn, new, symbols=256, width=384, steps=256):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            weights = new.weight(3 * width, width, gain=1.0), new.weight(width, width, gain=0.2)
            self.attend = nn.chain(nn.layer_norm(width), nn.causal_attention(*weights, heads=6))
            up, down = new.dense(width, 4 * width), new.dense(4 * width, width, gain=0.2)
            self.feed = nn.chain(nn.layer_norm(width), up, nn.gelu, down)

        def forward(self, x):
            x = x + self.attend(x)
            return x + self.feed(x)

    table = nn.lookup(new.weight(symbols, width, gain=width))
    positions = nn.add_parameter(new.weight(steps, width, gain=width))
    blocks = [Block() for _ in range(6)]
    head = nn.layer_norm(width), nn.rows, new.dense(width, symbols, gain=1.0)
    return nn.chain(table, positions, *blocks, *head)


@dataclass
class Workload:
    """A model, the shape of its batch, and its optimizer: ``"adam"`` or ``"momentum"``."""

    architecture: Callable
    shape: tuple
    classes: int
    optimizer: str
    text: bool = False

    def model(self, nn):
        return self.architecture(nn, Builder(nn))

    def batch(self):
        rng = np.random.default_rng(1)
        if self.text:
            x, labels = rng.integers(0, self.classes, (2, *self.shape))
            return x, labels.ravel()
        return rng.standard_normal(self.shape, np.float32), rng.integers(
            0, self.classes, self.shape[0]
        )


WORKLOADS = {
    "mlp": Workload(mlp, (128, 784), 10, "adam"),
    "cnn": Workload(cnn, (128, 1, 28, 28), 10, "adam"),
    "alexnet": Workload(alexnet, (128, 3, 224, 224), 1000, "momentum"),
    "resnet18": Workload(resnet18, (128, 3, 32, 32), 10, "momentum"),
    "resnet50": Workload(resnet50, (128, 3, 224, 224), 1000, "momentum"),
    "lstm": Workload(lstm, (64, 35), 10_000, "momentum", text=True),
    "gpt": Workload(gpt, (64, 256), 256, "adam", text=True),
}
RATES = {"adam": 1e-4, "momentum": 1e-3}
