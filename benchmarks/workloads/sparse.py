"""Graphs and recommenders, whose time goes into gathering and scattering."""

import numpy as np

from .building import workload


def graph(rng, n):
    source, target = rng.integers(0, n, (2, 10 * n))
    degree = np.maximum(np.bincount(target, minlength=n), 1.0)[:, None]
    return rng.standard_normal((n, 128)), source, target, degree, rng.integers(0, 40, n)


@workload(graph, 100_000)
def graph_network(nn, new, width=128):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.others = (
                nn.several([new.dense(width, width, 1.0) for _ in range(3)]) for _ in range(2)
            )
            self.head = new.dense(width, 40)

        def forward(self, x, source, target, degree, labels):
            for own, others in zip(self.own, self.others, strict=True):
                heard = nn.index_add(nn.xp.zeros_like(x), target, x[source]) / degree
                x = nn.relu(own(x) + others(heard))
            return nn.cross_entropy(self.head(x), labels)

    return Network()


def clicks(rng, n):
    ids = np.minimum(rng.zipf(1.2, (n, 26)), 20_000) - 1
    return rng.standard_normal((n, 13)), ids, rng.integers(0, 2, (n, 1)).astype(float)


@workload(clicks, 8192)
def recommender(nn, new, width=64):
    """DLRM: 26 tables, the products of all pairs of their rows, and two perceptrons."""

    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            tables = [nn.lookup(new.normal(20_000, width, scale=0.1)) for _ in range(26)]
            self.tables, self.bottom = nn.several(tables), new.perceptron(13, 512, 256, width)
            self.top = new.perceptron(width + 27 * 27, 512, 256, 1)

        def forward(self, numbers, ids, clicked):
            x = 0.1 * self.bottom(numbers)
            features = nn.xp.stack([x, *(t(ids[:, i]) for i, t in enumerate(self.tables))], 1)
            pairs = (features @ features.swapaxes(1, 2)).reshape(len(x), -1)
            return nn.binary_cross_entropy(self.top(nn.xp.concatenate([x, pairs], 1)), clicked)

    return Recommender()


def searches(rng, n):
    return rng.standard_normal((n, 100, 64)), rng.standard_normal((n, 100)), np.arange(n)[:, None]


@workload(searches, 4096, plain=True, late=True)
def ranking(nn, new, width=128):
    """A listwise ranker: the likelihood of the order in which a hundred results were rated."""
    xp = nn.xp

    def loss(p, results, ratings, rows):
        hidden = xp.tanh(results @ p["w"] + p["b"])
        scores = (hidden - hidden.mean(1, keepdims=True)) @ p["v"]
        ascending = scores[rows, xp.argsort(ratings, 1)]
        return (xp.log(xp.cumsum(xp.exp(ascending), 1)) - ascending).mean()

    w, b = new.normal(64, width, scale=0.1), new.normal(width, scale=0.1)
    return nn.program(loss, w=w, b=b, v=new.normal(width, scale=0.1))
