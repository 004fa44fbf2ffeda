"""Models of sequences."""

import numpy as np

from .building import labelled, text, workload


def rows(x):
    return x.reshape(-1, x.shape[-1])


@workload(text(35, 10_000), 64, "momentum")
def lstm(nn, new, words=10_000, width=650):
    table = nn.lookup(new.normal(words, width))
    layers = [[new.weight(4 * width, width, gain=1.0) for _ in "ih"] for _ in range(2)]
    return new.classifier(table, nn.lstm(layers), rows, new.dense(width, words, gain=20.0))


@workload(labelled((100, 64), 10), 64)
def lstm_cell(nn, new, width=256):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.lstm_cell(*(new.weight(4 * width, n, gain=1.0) for n in (64, width)))

        def forward(self, x):
            self.cell.truncate()
            for t in range(x.shape[1]):
                h = self.cell(x[:, t])
            return h

    return new.classifier(Reader(), new.dense(width, 10))


def decoder(nn, new, words, steps, width, depth, tied):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = new.parameter(words, width, scale=0.03 if tied else 1)
            self.positions = new.parameter(steps, width)
            blocks = [new.transformer_block(width, width // 64, causal=True) for _ in range(depth)]
            self.body = nn.chain(*blocks, nn.layer_norm(width), rows)
            self.head = None if tied else new.dense(width, words, gain=1.0)

        def forward(self, ids):
            x = self.body(nn.embed(ids, self.table) + self.positions)
            return x @ self.table.T if tied else self.head(x)

    return new.classifier(Decoder())


@workload(text(256, 256), 64, "adam", "bfloat16")
def gpt(nn, new):
    return decoder(nn, new, 256, 256, 384, 6, tied=False)


@workload(text(1024, 50_257), 8, precision="bfloat16")
def gpt2_small(nn, new):
    return decoder(nn, new, 50_257, 1024, 768, 12, tied=True)


@workload(text(512, 32_000), 16, precision="bfloat16")
def llama(nn, new, width=768, heads=12, steps=512):
    """With its norms, rotary positions and gates written out by hand."""
    xp, half = nn.xp, width // heads // 2
    angles = np.outer(np.arange(steps), 10_000.0 ** (-np.arange(half) / half)).astype(np.float32)
    cos, sin = (nn.constant(np.tile(wave(angles), 2)) for wave in (np.cos, np.sin))

    def rotate(x):
        return x * cos + xp.concatenate([-x[..., half:], x[..., :half]], -1) * sin

    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.parameter(np.ones(width, np.float32))

        def forward(self, x):
            return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.gain

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.between = Norm(), Norm()
            self.q, self.k, self.v, self.o = (new.dense(width, width, 1, False) for _ in "qkvo")
            self.gate, self.up = (new.dense(width, 2048, 1, False) for _ in "gu")
            self.down = new.dense(2048, width, 1, False)

        def forward(self, x):
            h = self.before(x)
            q, k, v = (
                layer(h).reshape(len(x), steps, heads, -1).swapaxes(1, 2)
                for layer in (self.q, self.k, self.v)
            )
            h = nn.attention(rotate(q), rotate(k), v, True)
            x = x + self.o(h.swapaxes(1, 2).reshape(x.shape))
            h = self.between(x)
            return x + self.down(nn.silu(self.gate(h)) * self.up(h))

    table, blocks = nn.lookup(new.normal(32_000, width)), [Block() for _ in range(6)]
    return new.classifier(table, *blocks, Norm(), rows, new.dense(width, 32_000, 1, False))


def sentence_pairs(rng, n):
    source, target = rng.integers(0, 16_000, (2, n, 100))
    padding = -1e4 * (np.arange(100) >= rng.integers(50, 101, (n, 1, 1)))
    return source, padding, target, rng.integers(0, 16_000, n * 100)


@workload(sentence_pairs, 96, precision="bfloat16")
def translator(nn, new, words=16_000, width=512, heads=8, steps=100):
    """An encoder and a decoder, with attention written out: learned biases, and masks."""
    future = nn.constant(np.triu(np.full((steps, steps), -1e4, np.float32), 1))

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.bias = nn.layer_norm(width), new.parameter(heads, steps, steps)
            self.q, self.k, self.v, self.o = (new.dense(width, width, 0.5) for _ in "qkvo")

        def forward(self, x, mask, memory=None):
            h = self.norm(x)
            memory = h if memory is None else memory
            q, k, v = (
                each.reshape(len(x), steps, heads, -1).swapaxes(1, 2)
                for each in (self.q(h), self.k(memory), self.v(memory))
            )
            weights = nn.softmax(q @ k.swapaxes(2, 3) / 8 + self.bias + mask, -1)
            return x + self.o((weights @ v).swapaxes(1, 2).reshape(x.shape))

    def feed():
        return nn.chain(nn.layer_norm(width), new.perceptron(width, 4 * width, width))

    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.lookup(new.normal(words, width)), new.dense(width, words, 1)
            self.attend = nn.several([Attention() for _ in range(9)])
            self.feed = nn.several([feed() for _ in range(6)])
            self.encoded, self.decoded = nn.layer_norm(width), nn.layer_norm(width)

        def forward(self, source, padding, target, labels):
            x, y, padding = self.table(source), self.table(target), padding[:, None]
            for n in range(3):
                x = self.attend[n](x, padding)
                x = x + self.feed[n](x)
            memory = self.encoded(x)
            for n in range(3, 6):
                y = self.attend[n + 3](self.attend[n](y, future), padding, memory)
                y = y + self.feed[n](y)
            return nn.cross_entropy(self.head(rows(self.decoded(y))), labels)

    return Translator()


@workload(lambda rng, n: (rng.standard_normal((n, 32, 256)),), 64, plain=True, late=True)
def state_space(nn, new, width=256, states=16):
    """A selective scan, as in Mamba, that predicts the next input."""
    xp = nn.xp

    def loss(p, x):
        pace, decay = 0.1 * xp.log1p(xp.exp(x @ p["pace"])), -xp.exp(p["decay"])
        write, read, h, outputs = x @ p["write"], x @ p["read"], 0, []
        for t in range(x.shape[1]):
            news = (pace[:, t] * x[:, t])[..., None] * write[:, t, None]
            h = xp.exp(pace[:, t, :, None] * decay) * h + news
            outputs.append((h * read[:, t, None]).sum(-1))
        return ((xp.stack(outputs, 1)[:, :-1] - x[:, 1:]) ** 2).mean()

    ports = {name: new.weight(states, width).T.copy() for name in ("write", "read")}
    return nn.program(loss, pace=new.weight(width, width), decay=new.normal(width, states), **ports)
