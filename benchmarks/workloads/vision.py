"""Classifiers of images."""

import numpy as np

from .building import labelled, workload

IMAGENET = labelled((3, 224, 224), 1000)


@workload(labelled((784,), 10), 128, "adam")
def mlp(nn, new):
    return new.classifier(new.perceptron(784, 512, 256, 10))


@workload(labelled((1, 28, 28), 10), 128, "adam")
def cnn(nn, new):
    def stage(inputs, outputs):
        return new.conv(inputs, outputs, 3, padding=1), nn.batch_norm(outputs), nn.relu

    return new.classifier(
        *(*stage(1, 32), nn.max_pool(2, 2), *stage(32, 64), nn.max_pool(2, 2), nn.flatten),
        *(new.dense(64 * 7 * 7, 128), nn.relu, new.dense(128, 10, gain=0.5)),
    )


@workload(IMAGENET, 128, "momentum")
def alexnet(nn, new):
    return new.classifier(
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
    return new.classifier(*stem, *blocks, nn.global_average, new.dense(channels, classes, gain=0.5))


@workload(labelled((3, 32, 32), 10), 128, "momentum")
def resnet18(nn, new):
    return resnet(nn, new, [*new.conv_norm(3, 64, 3), nn.relu], [2, 2, 2, 2], False, 10)


@workload(IMAGENET, 128, "momentum", "bfloat16")
def resnet50(nn, new):
    stem = [*new.conv_norm(3, 64, 7, 2), nn.relu, nn.max_pool(3, 2, 1)]
    return resnet(nn, new, stem, [3, 4, 6, 3], True, 1000)


@workload(IMAGENET, 128, precision="bfloat16")
def mobilenet_v2(nn, new):
    class Block(nn.Module):
        def __init__(self, inputs, outputs, stride, growth):
            super().__init__()
            wide = inputs * growth
            body = [*new.conv_norm(inputs, wide, 1), nn.relu6] if growth > 1 else []
            body += [*new.conv_norm(wide, wide, 3, stride, groups=wide), nn.relu6]
            self.body = nn.chain(*body, *new.conv_norm(wide, outputs, 1))
            self.residual = stride == 1 and inputs == outputs

        def forward(self, x):
            return x + self.body(x) if self.residual else self.body(x)

    layers, channels = [*new.conv_norm(3, 32, 3, 2), nn.relu6], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, depth, stride in stages:
        for position in range(depth):
            layers.append(Block(channels, width, 1 if position else stride, 6 if width > 16 else 1))
            channels = width
    head = *new.conv_norm(320, 1280, 1), nn.relu6, nn.global_average
    return new.classifier(*layers, *head, new.dense(1280, 1000, gain=0.5))


@workload(IMAGENET, 64, precision="bfloat16")
def convnext_tiny(nn, new):
    def last(x):
        return nn.xp.moveaxis(x, 1, -1)

    def first(x):
        return nn.xp.moveaxis(x, -1, 1)

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            mix = new.conv(width, width, 7, 1, 3, groups=width), last, nn.layer_norm(width)
            self.body = nn.chain(
                *mix, new.dense(width, 4 * width), nn.gelu, new.dense(4 * width, width)
            )
            self.scale = new.parameter(width, scale=0.1)

        def forward(self, x):
            return x + first(self.scale * self.body(x))

    layers = [new.conv(3, 96, 4, 4), last, nn.layer_norm(96), first]
    for width, depth in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            layers += [last, nn.layer_norm(width // 2), first, new.conv(width // 2, width, 2, 2)]
        layers += [Block(width) for _ in range(depth)]
    head = nn.global_average, nn.layer_norm(768), new.dense(768, 1000, gain=0.5)
    return new.classifier(*layers, *head)


@workload(IMAGENET, 128, precision="bfloat16")
def vit_small(nn, new, width=384):
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = new.conv(3, width, 16, 16)
            self.token, self.positions = new.parameter(1, 1, width), new.parameter(197, width)

        def forward(self, x):
            patches = self.embed(x).reshape(len(x), width, -1).swapaxes(1, 2)
            token = nn.xp.broadcast_to(self.token, (len(x), 1, width))
            return nn.xp.concatenate([token, patches], 1) + self.positions

    blocks = [new.transformer_block(width, 6, causal=False) for _ in range(12)]
    head = (lambda x: x[:, 0]), nn.layer_norm(width), new.dense(width, 1000, gain=0.5)
    return new.classifier(Patches(), *blocks, *head)


@workload(IMAGENET, 64, precision="bfloat16")
def regnet(nn, new, group=16):
    """RegNetY-800MF: grouped convolutions, and gates that squeeze and excite."""

    class Block(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            stride = 1 if inputs == width else 2
            grouped = new.conv_norm(width, width, 3, stride, groups=width // group)
            self.body = nn.chain(*new.conv_norm(inputs, width, 1), nn.relu, *grouped, nn.relu)
            squeeze = new.perceptron(width, inputs // 4, width)
            self.gate = nn.chain(nn.global_average, squeeze, nn.sigmoid)
            self.last = nn.chain(*new.conv_norm(width, width, 1))
            self.skip = nn.chain(*new.conv_norm(inputs, width, 1, 2)) if stride == 2 else None

        def forward(self, x):
            h = self.body(x)
            h = self.last(h * self.gate(h)[:, :, None, None])
            return nn.relu(h + (x if self.skip is None else self.skip(x)))

    widths = [32, 64, *[144] * 3, *[320] * 8, *[784] * 2]
    blocks = [Block(*pair) for pair in zip(widths, widths[1:], strict=False)]
    head = nn.global_average, new.dense(784, 1000, gain=0.5)
    return new.classifier(*new.conv_norm(3, 32, 3, 2), nn.relu, *blocks, *head)


def windowed_tokens(rng, n):
    apart = np.subtract.outer(np.arange(7), np.arange(7)) + 6
    offsets = (13 * apart[:, None, :, None] + apart[None, :, None, :]).reshape(49, 49)
    return rng.standard_normal((n, 28 * 28, 192)), offsets, rng.integers(0, 100, n)


@workload(windowed_tokens, 64, precision="bfloat16", late=True)
def swin(nn, new, width=192, heads=6):
    """Four blocks of attention within shifted 7 x 7 windows, with a bias for each offset."""

    class Block(nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.shift, self.norm = shift, nn.layer_norm(width)
            self.qkv, self.out = new.dense(width, 3 * width, 1), new.dense(width, width, 0.3)
            self.biases = new.parameter(heads, 13 * 13, scale=0.1)
            up, down = new.dense(width, 4 * width), new.dense(4 * width, width, 0.3)
            self.feed = nn.chain(nn.layer_norm(width), up, nn.gelu, down)

        def rolled(self, x, sign):
            return nn.xp.roll(x, (sign * self.shift,) * 2, (1, 2)) if self.shift else x

        def forward(self, x, offsets):
            h = self.rolled(self.norm(x).reshape(-1, 28, 28, width), -1)
            h = h.reshape(-1, 4, 7, 4, 7, width).swapaxes(2, 3).reshape(-1, 49, width)
            qkv = self.qkv(h).reshape(len(h), 49, 3, heads, -1).swapaxes(1, 3)
            q, k, v = (qkv[:, :, part] for part in range(3))
            weights = nn.softmax(q @ k.swapaxes(2, 3) * 32**-0.5 + self.biases[:, offsets], -1)
            h = self.out((weights @ v).swapaxes(1, 2).reshape(h.shape))
            h = h.reshape(-1, 4, 4, 7, 7, width).swapaxes(2, 3).reshape(-1, 28, 28, width)
            x = x + self.rolled(h, 1).reshape(x.shape)
            return x + self.feed(x)

    class Swin(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.several([Block(shift) for shift in (0, 3, 0, 3)])
            self.head = new.dense(width, 100)

        def forward(self, x, offsets, labels):
            for block in self.blocks:
                x = block(x, offsets)
            return nn.cross_entropy(self.head(x.mean(1)), labels)

    return Swin()
