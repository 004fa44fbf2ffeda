"""Training on a loss that holds derivatives gives PyTorch's gradients."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close


def gradient(y, x):
    return np.sum(y).grad(create_graph=True).get(x)


def peer_gradient(torch, y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def peers(torch, model):
    return [torch.tensor(p.as_ndarray(), requires_grad=True) for p in model.parameters().values()]


def assert_same_step(torch, model, loss, weights, peer_loss):
    assert_close(loss, peer_loss.item(), 1e-10)
    grads = loss.grad()
    expected = torch.autograd.grad(peer_loss, weights, materialize_grads=True)
    for parameter, wanted in zip(model.parameters().values(), expected, strict=True):
        assert_close(grads.get(parameter), wanted.numpy(), 1e-9)
    return grads


def oscillator_loss(model, times):
    """How far the model is from u'' + u = 0 with u(0) = 0 and u'(0) = 1."""
    t = rm.Variable(times)
    with model.train():
        u = model(t)
    du = gradient(u, t)
    return np.mean((gradient(du, t) + u) ** 2) + u[0, 0] ** 2 + (du[0, 0] - 1) ** 2


def test_a_differential_equation_has_pytorchs_gradients(device, float64):
    torch = pytest.importorskip("torch")
    model = rm.Sequential([rm.Dense(8), rm.Tanh(), rm.Dense(1)])
    times = np.linspace(0, 2, 16)[:, None]
    for _ in range(2):
        loss = oscillator_loss(model, times)
        weights = w1, b1, w2, b2 = peers(torch, model)
        t = torch.tensor(times, requires_grad=True)
        u = torch.tanh(t @ w1 + b1) @ w2 + b2
        du = peer_gradient(torch, u, t)
        residual = peer_gradient(torch, du, t) + u
        peer_loss = (residual**2).mean() + u[0, 0] ** 2 + (du[0, 0] - 1) ** 2
        assert_same_step(torch, model, loss, weights, peer_loss).update(rm.Sgd(0.05))


def test_a_network_solves_the_differential_equation():
    model, opt = rm.Sequential([rm.Dense(16), rm.Tanh(), rm.Dense(1)]), rm.Adam(0.02)
    times = np.linspace(0, 2, 16)[:, None]
    for _ in range(500):
        oscillator_loss(model, times).grad().update(opt)
    assert_close(model(times), np.sin(times), 0.02)


def critic():
    return rm.Sequential(
        [
            rm.Conv2d(4, padding=1),
            rm.LeakyRelu(0.2),
            rm.MaxPool2d(2, stride=2),
            rm.Conv2d(4, stride=2, padding=1),
            rm.Tanh(),
            rm.Flatten(),
            rm.Dense(1),
        ]
    )


def critic_loss(model, real, fake, share):
    mixed = rm.Variable(share * real + (1 - share) * fake)
    with model.train():
        slopes = rm.flatten(gradient(model(mixed), mixed))
        distance = np.mean(model(fake)) - np.mean(model(real))
    return distance + 10 * np.mean((np.linalg.norm(slopes, axis=1) - 1) ** 2)


def batch():
    return *np.random.randn(2, 3, 2, 8, 8), np.random.rand(3, 1, 1, 1)


def test_a_gradient_penalty_has_pytorchs_gradients(device, float64):
    torch = pytest.importorskip("torch")
    functional, model, (real, fake, share) = torch.nn.functional, critic(), batch()
    loss = critic_loss(model, real, fake, share)
    weights = w1, b1, w2, b2, w3, b3 = peers(torch, model)

    def peer(x):
        h = functional.leaky_relu(functional.conv2d(x, w1.flip(2, 3), padding=1) + b1, 0.2)
        h = functional.conv2d(functional.max_pool2d(h, 2), w2.flip(2, 3), stride=2, padding=1)
        return torch.tanh(h + b2).flatten(1) @ w3 + b3

    mixed = torch.tensor(share * real + (1 - share) * fake, requires_grad=True)
    lengths = peer_gradient(torch, peer(mixed), mixed).flatten(1).norm(dim=1)
    distance = peer(torch.tensor(fake)).mean() - peer(torch.tensor(real)).mean()
    assert_same_step(torch, model, loss, weights, distance + 10 * ((lengths - 1) ** 2).mean())


@pytest.mark.gpu
def test_a_gradient_penalty_step_can_be_captured(gpu):
    losses = []
    for wrap in (lambda step: step, rm.capture):
        np.random.seed(0)
        model, opt = critic(), rm.Sgd(0.01)

        def step(*data, model=model, opt=opt):
            loss = critic_loss(model, *data)
            loss.grad().update(opt, models=list(model.iter_models()))
            return loss

        step = wrap(step)
        losses.append([float(step(*map(rm.constant, batch()))) for _ in range(5)])
    assert_close(losses[1], losses[0], 1e-4)


def test_a_replaced_gradient_keeps_its_history(device):
    x = rm.Variable([1.0, 2.0])
    grads = rm.sum(x * x).grad(create_graph=True)
    grads.set(x, 2 * grads.get(x))
    assert_close(rm.sum(grads.get(x) * x).grad().get(x), [8, 16])


@pytest.mark.parametrize(
    ("threshold", "expected"), [(100, [12, 16]), (np.inf, [12, 16]), (1, [0.6, 0.8])]
)
def test_a_clipped_gradient_keeps_its_history(device, threshold, expected):
    """Clipped to length 1 the gradient is x / |x|, and its product with x is |x|."""
    x = rm.Variable([3.0, 4.0])
    grads = rm.sum(x * x).grad(create_graph=True)
    assert_close(rm.GradientClipping(threshold)(grads), 10)
    assert_close(rm.sum(grads.get(x) * x).grad().get(x), expected)


def test_weight_decay_is_differentiated_outside_train(device):
    layer = rm.Dense(1, input_size=(1,), initializer=rm.Constant(1), weight_decay=0.5)
    with layer.train():
        loss = rm.sum(layer(np.ones((1, 1))) ** 2)
    w = layer.params.w
    first = loss.grad(create_graph=True).get(w)  # 2 w + 0.5 w
    assert_close(rm.sum(first).grad().get(w), [[2.5 + 0.5]])  # This pass adds its own 0.5 w.
