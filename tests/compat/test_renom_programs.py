"""Programs written the way ReNom's users write them, run through ReNom's import paths."""

import copy
import importlib

import numpy as np
import pytest

from renomlike import compat

from ..helpers import assert_close

compat.install()
rm = importlib.import_module("renom")
randn = np.random.randn


def mlp(*sizes):
    layers = [layer for size in sizes for layer in (rm.Dense(size), rm.Tanh())]
    return rm.Sequential(layers[:-1])


def weights(model):
    return [node.as_ndarray() for layer in model.iter_models() for node in layer.params.values()]


def assert_same_weights(actual, expected, tol=1e-10):
    assert actual
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, tol)


class Gan(rm.Model):
    def __init__(self):
        self.gen, self.dis = mlp(8, 2), mlp(8, 1)

    def forward(self, x, z):
        real, fake = self.dis(x), self.dis(self.gen(z))
        ones = np.ones(real.shape)
        self.dis_loss = rm.sigmoid_cross_entropy(real, ones) + rm.sigmoid_cross_entropy(
            fake, 0 * ones
        )
        self.gen_loss = rm.sigmoid_cross_entropy(fake, ones)


def test_a_gan_goes_through_one_graph_twice(device, float64):
    """The second pass sees the weights that the graph was computed with."""
    gan, x, z = Gan(), randn(6, 2), randn(6, 3)
    gan(x, z)
    expected = []
    for part, loss in (("gen", "gen_loss"), ("dis", "dis_loss")):
        twin = copy.deepcopy(gan)
        with getattr(twin, part).train():
            twin(x, z)
        getattr(twin, loss).grad().update(rm.Adam(lr=0.1))
        expected += weights(getattr(twin, part))

    with gan.train():
        gan(x, z)
    with gan.gen.prevent_update():
        gan.dis_loss.grad(detach_graph=False).update(rm.Adam(lr=0.1))
    with gan.dis.prevent_update():
        gan.gen_loss.grad().update(rm.Adam(lr=0.1))
    assert_same_weights(weights(gan), expected, 1e-8)


def test_a_dqn_learns_a_corridor(device):
    """Three cells; going right from the last pays 1 and ends. So Q(s, right) is 0.5^(2 - s)."""
    states, actions = np.repeat(np.arange(3), 2), np.tile([0, 1], 3)
    following = np.clip(states + 2 * actions - 1, 0, 3)
    network, target = mlp(2), mlp(2)
    network.set_initializer(rm.utility.initializer.Constant(0))
    codes, optimizer = np.eye(4), rm.Sgd(lr=1.0, momentum=0)
    network(codes)
    for step in range(90):
        if step % 6 == 0:
            target.copy_params(network)
        future = np.max(target(codes[following]).as_ndarray(), axis=1)
        wanted = network(codes[states])
        wanted.setflags(write=True)
        for i, action in enumerate(actions):
            wanted[i, action] = 1 if following[i] == 3 else 0
            wanted[i, action] += 0 if following[i] == 3 else 0.5 * future[i]
        with network.train():
            loss = rm.ClippedMeanSquaredError()(network(codes[states]), wanted)
        loss.grad().update(optimizer)
    assert_close(network(codes[:3]), [[0.125, 0.25], [0.125, 0.5], [0.25, 1]], 0.02)


class Vae(rm.Model):
    def __init__(self):
        self.encoder = rm.Sequential([rm.Conv2d(4, stride=2, padding=1), rm.Relu(), rm.Flatten()])
        self.mean, self.log_var = rm.Dense(2), rm.Dense(2)
        self.expand = rm.Dense(16)
        self.decoder = rm.Deconv2d(1, filter=2, stride=2)

    def forward(self, x):
        h = self.encoder(x)
        mean, log_var = self.mean(h), self.log_var(h)
        z = mean + rm.exp(log_var / 2) * randn(*mean.shape)
        logits = self.decoder(rm.reshape(rm.tanh(self.expand(z)), (len(x), 4, 2, 2)))
        divergence = -0.5 * rm.sum(1 + log_var - mean**2 - rm.exp(log_var)) / len(x)
        return divergence + rm.sigmoid_cross_entropy(logits, x)


def test_a_vae_trains_with_a_rate_changed_by_hand(device):
    x = np.zeros((8, 1, 4, 4))
    x[::2, :, :2] = x[1::2, :, 2:] = 1
    model, optimizer, losses = Vae(), rm.Adam(), []
    for step in range(80):
        optimizer._lr = 0.03 if step < 60 else 0.003
        with model.train():
            loss = model(x)
        loss.grad().update(optimizer)
        losses.append(float(loss))
    # A model that ignores its code cannot do better than 16 ln 2, which is 11.1.
    assert np.mean(losses[-10:]) < 6


class cube(rm.UnaryOp):
    """The hooks return bare arrays."""

    @classmethod
    def _oper_cpu(cls, arg):
        return arg**3

    @classmethod
    def _oper_gpu(cls, arg):
        return rm.get_gpu(arg) ** 3

    def _backward_cpu(self, context, dy, **kwargs):
        if isinstance(self.attrs._arg, rm.Node):
            self.attrs._arg._update_diff(context, 3 * self.attrs._arg**2 * dy, **kwargs)

    def _backward_gpu(self, context, dy, **kwargs):
        if isinstance(self.attrs._arg, rm.Node):
            dx = 3 * rm.get_gpu(self.attrs._arg) ** 2 * rm.get_gpu(dy)
            self.attrs._arg._update_diff(context, dx, **kwargs)


class scale(rm.Node):
    """The hooks build the node."""

    def __new__(cls, x, factor):
        return cls.calc_value(x, factor)

    @classmethod
    def _finish(cls, value, x, factor):
        ret = cls._create_node(value)
        ret.attrs._x, ret.attrs._factor = x, factor
        return ret

    @classmethod
    def _oper_cpu(cls, x, factor):
        return cls._finish(rm.to_value(x) * factor, x, factor)

    @classmethod
    def _oper_gpu(cls, x, factor):
        return cls._finish(rm.get_gpu(x) * factor, x, factor)

    def _backward_cpu(self, context, dy, **kwargs):
        self.attrs._x._update_diff(context, dy * self.attrs._factor, **kwargs)

    _backward_gpu = _backward_cpu


class clip_gradient(scale):
    def _update_diff(self, context, dy, **kwargs):
        if context.add(self, dy):
            total = rm.Node(context.get(self)).as_ndarray()
            self.backward(context, np.clip(total, -1, 1), **kwargs)


def test_user_ops_in_both_styles_mix_with_built_in_ones(device):
    x = rm.Variable(np.array([1.0, -2.0]))
    h = scale(cube(x * 1), 0.5)
    assert_close(rm.sum(h + h * x).grad().get(x), [3.5, -10])
    assert cube(np.ones(2)).attrs.get_names() == []


def test_an_overridden_update_diff_sees_the_whole_gradient(device):
    x = rm.Variable(np.ones(3))
    h = clip_gradient(x, 2.0)
    loss = rm.sum(h * np.array([0.75, 0.25, -5])) + rm.sum(h * 0.5)
    assert_close(loss.grad().get(x), [2, 1.5, -2])


def test_a_subclass_of_relu_does_guided_backpropagation(device):
    class guided(rm.relu):
        def _backward_cpu(self, context, dy, **kwargs):
            self.attrs._arg._update_diff(context, np.where((self > 0) & (dy > 0), dy, 0), **kwargs)

        def _backward_gpu(self, context, dy, **kwargs):
            self._backward_cpu(context, rm.get_gpu(dy).new_array(), **kwargs)

    x = rm.Variable(np.array([1.0, 2.0, -3.0]))
    assert_close(rm.sum(guided(x) * np.array([2, -2, 2])).grad().get(x), [2, 0, 0])


def test_a_subclass_of_conv2d_masks_its_kernel(device):
    class Causal(rm.Conv2d):
        def __init__(self, channel):
            super().__init__(channel, filter=3, padding=1, ignore_bias=True)

        def weight_initiallize(self, input_size):
            w = self._initializer((self._channel, input_size[0], *self._kernel))
            w[:, :, 0] = 0  # The kernel is flipped, so its top row meets the pixels below.
            self.params = {"w": rm.Variable(w, auto_update=True)}

        def forward(self, x):
            return rm.relu(super().forward(x))

    layer, x = Causal(4), randn(1, 2, 5, 5)
    before = layer(x).as_ndarray()
    x[:, :, 3:] += 1
    after = layer(x).as_ndarray()
    assert_close(after[:, :, :3], before[:, :, :3])
    assert np.abs(after[:, :, 3:] - before[:, :, 3:]).max() > 0.01


def test_fine_tuning_slices_resizes_and_freezes(device):
    model = rm.Sequential(
        [rm.Conv2d(2), rm.BatchNormalize(mode="feature"), rm.Relu(), rm.Flatten(), rm.Dense(5)]
    )
    x = randn(4, 1, 5, 5)
    with model.train():
        model(x)
    original, body = copy.deepcopy(model), rm.Sequential(model[:4])
    head = model._layers[-1]
    head._output_size, head.params = 3, {}
    model.set_auto_update(True)
    body.set_auto_update(False)
    optimizer, losses = rm.Sgd(), []
    for momentum in (0.0, 0.5, 0.9):
        optimizer._momentum = momentum
        loss = rm.softmax_cross_entropy(model(x), np.eye(3)[[0, 1, 2, 0]])
        loss.grad().update(optimizer)
        losses.append(float(loss))
    assert losses[2] < losses[1] < losses[0]
    assert (model(x).shape, original(x).shape) == ((4, 3), (4, 5))
    assert_same_weights(weights(body), weights(original[:4]))


def test_batch_norm_statistics_can_be_read_and_set(device):
    source, layer = rm.BatchNormalize(momentum=1.0), rm.BatchNormalize(input_size=(3,))
    x = randn(6, 3)
    with source.train():
        source(x)
    assert_close(np.asarray(rm.to_value(source._mov_std)), x.var(0, ddof=1, keepdims=True))
    layer._mov_mean, layer._mov_std = source._mov_mean, np.full((1, 3), 4.0)
    layer.params = {"w": rm.Variable(np.ones((1, 3))), "b": rm.Variable(np.zeros((1, 3)))}
    layer.set_models(inference=True)
    assert_close(layer(x), (x - x.mean(0)) / 2)


def test_an_lstm_is_stepped_by_hand_and_truncated(device):
    model, optimizer, losses = rm.Sequential([rm.Lstm(8), rm.Dense(1)]), rm.Adam(lr=0.05), []
    x = randn(3, 16, 1)
    for _ in range(40):
        loss = 0
        with model.train():
            for t, step in enumerate(x):
                loss += rm.mse(model(step), x[t - 1] if t else 0 * step)
        loss.grad().update(optimizer)
        model.truncate()
        losses.append(loss.as_ndarray())
    assert losses[-1] < 0.1 * losses[0]


def test_a_custom_optimizer_and_a_hand_made_update(device):
    class Sign(rm.Optimizer):
        def _get_cpu(self, dy, node):
            return 0.25 * np.sign(dy)

        def _get_gpu(self, dy, node):
            return rm.get_gpu(self._get_cpu(rm.get_gpu(dy).new_array(), node))

    w = rm.Variable(np.array([1.0, -1.0]))
    rm.sum(w * w).grad().update(Sign())
    assert_close(w, [0.75, -0.75])
    grads = rm.sum(w * w).grad()
    for node in grads._auto_updates:
        grads.variables[id(node)] = grads.get(node) / 3
    grads.update()
    assert_close(w, [0.25, -0.25])


def test_other_libraries_can_read_outputs_their_slices_and_weights(device):
    """matplotlib, pandas and scikit-learn read host memory, as np.asarray does."""
    model = mlp(4, 3)
    y = model(randn(5, 2))
    for node in (y, y[:, 1], y[0].reshape(3, 1), model[0].params.w):
        assert_close(np.asarray(node), node.as_ndarray(), 0)


def test_outputs_and_weights_can_be_plotted():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    model = mlp(4, 3)
    y, axes = model(randn(5, 2)), figure.add_subplot()
    (line,) = axes.plot(y.as_ndarray()[:, 0], y[:, 1])
    assert_close(line.get_ydata(orig=False), y.as_ndarray()[:, 1])
    assert_close(axes.imshow(y).get_array().filled(np.nan), y.as_ndarray())
    w = model[0].params.w
    assert_close(axes.imshow(w).get_array().filled(np.nan), w.as_ndarray())
