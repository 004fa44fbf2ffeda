"""A model with weights in every kind of place, and ways to see which of them move."""

import numpy as np

import renomlike as rm

X = np.linspace(-1, 1, 12).reshape(4, 3)


class Net(rm.Model):
    def __init__(self):
        self.body, self.head = rm.Dense(3), rm.Dense(2)
        self.token = rm.Variable(np.random.rand(3))
        self.scales = ({"a": rm.Variable(2.0)},)
        self.table = rm.Variable(np.random.rand(2), auto_update=False)

    def forward(self, x):
        return self.head(self.body(x) + self.token) * self.scales[0]["a"] + self.table


def values(model):
    return {name: node.as_ndarray() for name, node in model.parameters().items()}


def step(model, opt=None, x=X):
    with model.train():
        grads = rm.sum(model(x) ** 2).grad()
    grads.update(opt or rm.Sgd(0.01))
    return grads


def moved(model, act=step):
    before = values(model)
    act(model)
    return {name for name, now in values(model).items() if not np.array_equal(now, before[name])}
