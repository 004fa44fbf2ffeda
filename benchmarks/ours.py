"""The workloads' layers and training step in renomlike."""

import functools

import numpy as np

import renomlike as rm

from .workloads import RATES

xp, Module, parameter, several = np, rm.Model, rm.Variable, list
relu, relu6, gelu, silu, sigmoid = rm.relu, rm.relu6, rm.gelu, rm.swish, rm.sigmoid
flatten, global_average, index_add = rm.flatten, rm.global_average_pool, rm.index_add
cross_entropy, binary_cross_entropy = rm.softmax_cross_entropy, rm.sigmoid_cross_entropy
embed, constant, softmax = rm.lookup, rm.constant, rm.softmax
use_dropout = True


def chain(*layers):
    return rm.Sequential(layers)


def _given(w):
    return lambda shape: w.reshape(shape)


def dense(w, bias):
    return rm.Dense(len(w), w.shape[1:], ignore_bias=not bias, initializer=_given(w.T))


def conv(w, stride, padding, bias, groups):
    settings = {"ignore_bias": not bias, "initializer": _given(w[:, :, ::-1, ::-1])}
    return rm.Conv2d(len(w), w.shape[2:], padding, stride, groups=groups, **settings)


def lookup(w):
    return rm.Lookup(w.shape[1], len(w), initializer=_given(w))


def batch_norm(channels):
    return rm.BatchNormalize(mode="feature", momentum=0.1, initializer=rm.Constant(1))


def layer_norm(width):
    return rm.LayerNorm()


def group_norm(channels):
    return rm.GroupNormalize(initializer=rm.Constant(1))


def max_pool(kernel, stride, padding=0):
    return rm.MaxPool2d(kernel, padding, stride)


def lrn():
    return rm.Lrn(n=5, k=2, a=1e-4, b=0.75)


def dropout(x):
    return rm.dropout(x, 0.5, inference=not use_dropout)


def leaky_relu(x):
    return rm.leaky_relu(x, 0.2)


def upsample(x):
    return rm.upsample(x, 2)


def attention(q, k, v, causal):
    return rm.attention(q, k, v, causal=causal)


def gradient(function):
    return rm.grad(function)


class program(Module):
    def __init__(self, loss, **values):
        self.loss, self.params = loss, {name: rm.Variable(value) for name, value in values.items()}

    def forward(self, *batch):
        return self.loss(self.params, *batch)


def _load_gates(params, suffix, weights):
    params[f"b{suffix}"].copy_from(np.zeros((1, len(weights[0]))))
    for name, w in zip(("w", "wr"), weights, strict=True):
        i, f, g, o = np.split(w, 4)
        params[f"{name}{suffix}"].copy_from(np.concatenate([g, f, i, o]).T)


def lstm_cell(w, wr):
    layer = rm.Lstm(wr.shape[1], w.shape[1:])
    _load_gates(layer.params, "", (w, wr))
    return layer


class lstm(Module):
    def __init__(self, layers):
        width = layers[0][0].shape[1]
        self.lstm = rm.SequenceLstm(width, len(layers), input_size=(width,))
        for n, pair in enumerate(layers):
            _load_gates(self.lstm.params, n, pair)

    def forward(self, x):
        return self.lstm(x)[0]


def self_attention(qkv, out, heads, causal):
    layer = rm.MultiHeadAttention(heads, causal=causal, input_size=out.shape[1:])
    layer.params.w.copy_from(qkv.T)
    layer.params.wo.copy_from(out.T)
    return layer


def place(array):
    """Data on the active device. Images are channels-last, as PyTorch's are."""
    if not rm.is_cuda_active():
        return array if array.dtype.kind == "i" else rm.constant(array)
    if array.dtype.kind == "i":
        return rm.GPUValue(array, dtype=np.int64)
    if array.ndim == 4:
        return rm.constant(rm.GPUValue(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))
    return rm.constant(rm.GPUValue(array))


class Run:
    """One workload, ready to step. ``precision`` is ``"tf32"``, ``"bfloat16"`` or ``"cpu"``."""

    def __init__(self, model, batch, optimizer, precision):
        self.model, self.low = model, "bfloat16" if precision == "bfloat16" else None
        rules = {"adam": rm.Adam, "adamw": rm.AdamW}
        momentum = functools.partial(rm.Sgd, momentum=0.9, nesterov=False)
        self.opt, self.batch = (
            rules.get(optimizer, momentum)(RATES[optimizer]),
            [*map(place, batch)],
        )

    def _step(self, *batch):
        with self.model.train(), rm.autocast(self.low):
            loss = self.model(*batch)
        loss.grad().update(self.opt)
        return loss

    def step(self):
        return self._step(*self.batch)

    def captured(self):
        step = rm.capture(self._step)
        for _ in range(65):  # Past the early checks, to the state of a long run.
            step(*self.batch)
        assert step._captured.misses == 0, "the step is not being replayed"
        return lambda: step(*self.batch)

    def peak_bytes(self):
        """The most memory in use at once during a step, which is what PyTorch reports too."""
        import cupy

        pool, peak = cupy.get_default_memory_pool(), [0]

        def allocate(size):
            memory = pool.malloc(size)
            peak[0] = max(peak[0], pool.used_bytes())
            return memory

        with cupy.cuda.using_allocator(allocate):
            self.step()
        return peak[0]


def start(precision):
    """Load the libraries and open the device, which is no part of the first step."""
    rm.set_cuda_active(precision != "cpu")
    rm.config.set(tf32=True)
    if rm.is_cuda_active():
        rm.GPUValue([0.0]).new_array()


def wait():
    if rm.is_cuda_active():
        rm.cuda.cuDeviceSynchronize()


def release():
    if rm.is_cuda_active():
        rm.cuda.release_mem_pool()
