"""From equal weights, a small ResNet follows PyTorch's loss."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close


class Unit(rm.Model):
    def __init__(self, channels, size, stride=1):
        self.conv = rm.Conv2d(channels, size, size // 2, stride, ignore_bias=True)
        self.norm = rm.BatchNormalize(momentum=0.1, mode="feature", initializer=rm.Uniform(0.5, 1))

    def forward(self, x):
        return self.norm(self.conv(x))


class ResNet(rm.Model):
    def __init__(self):
        self.stem, self.a, self.b = Unit(4, 3), Unit(4, 3), Unit(4, 3)
        self.c, self.d, self.skip = Unit(8, 3, 2), Unit(8, 3), Unit(8, 1, 2)
        self.head = rm.Dense(3)

    def forward(self, x):
        x = rm.max_pool2d(rm.relu(self.stem(x)), 3, 2, 1)
        x = rm.relu(self.b(rm.relu(self.a(x))) + x)
        x = rm.relu(self.d(rm.relu(self.c(x))) + self.skip(x))
        return self.head(x.mean((2, 3)))


def peer_logits(F, weights, running, x, training):
    def unit(name, x, stride=1):
        w = weights[f"{name}.conv.w"].flip(2, 3)
        x = F.conv2d(x, w, stride=stride, padding=w.shape[2] // 2)
        mean, variance = running.setdefault(name, (x.new_zeros(len(w)), x.new_zeros(len(w))))
        gain, bias = (weights[f"{name}.norm.{key}"].flatten() for key in "wb")
        return F.batch_norm(x, mean, variance, gain, bias, training)

    x = F.max_pool2d(unit("stem", x).relu(), 3, 2, 1)
    x = (unit("b", unit("a", x).relu()) + x).relu()
    x = (unit("d", unit("c", x, 2).relu()) + unit("skip", x, 2)).relu()
    return x.mean((2, 3)) @ weights["head.w"] + weights["head.b"]


def test_twenty_steps_in_float64(device, float64):
    torch = pytest.importorskip("torch")
    F = torch.nn.functional
    images, labels = np.random.randn(2, 6, 3, 8, 8), np.random.randint(3, size=(2, 6))
    model, running = ResNet(), {}
    model(images[0])
    weights = {
        name: torch.tensor(node.as_ndarray(), requires_grad=True)
        for name, node in model.parameters().items()
    }
    opt = rm.Sgd(0.05, 0.9, weight_decay=1e-3)
    peer_opt = torch.optim.SGD(weights.values(), 0.05, 0.9, weight_decay=1e-3, nesterov=True)
    ours, theirs = [], []
    for step in range(20):
        x, t = images[step % 2], labels[step % 2]
        with model.train():
            loss = rm.softmax_cross_entropy(model(x), t)
        loss.grad().update(opt)
        ours.append(float(loss))
        peer_opt.zero_grad()
        logits = peer_logits(F, weights, running, torch.tensor(x), True)
        loss = F.cross_entropy(logits, torch.tensor(t))
        loss.backward()
        peer_opt.step()
        theirs.append(loss.item())
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, equal_nan=False)
    assert ours[-1] < ours[0] / 2
    model.set_models(inference=True)
    logits = peer_logits(F, weights, running, torch.tensor(x), False)
    assert_close(model(x), logits.detach().numpy(), 1e-6)
