"""The workloads' layers and training step in renomlike."""

import numpy as np

import renomlike as rm

from .workloads import RATES

Module = rm.Model
relu, gelu, flatten, global_average = rm.relu, rm.gelu, rm.flatten, rm.global_average_pool
use_dropout = True


def chain(*layers):
    return rm.Sequential(layers)


def _given(w):
    return lambda shape: w.reshape(shape)


def dense(w):
    return rm.Dense(len(w), w.shape[1:], initializer=_given(w.T))


def conv(w, stride, padding, bias):
    flipped = _given(w[:, :, ::-1, ::-1])
    return rm.Conv2d(
        len(w), w.shape[2:], padding, stride, ignore_bias=not bias, initializer=flipped
    )


def lookup(w):
    return rm.Lookup(w.shape[1], len(w), initializer=_given(w))


def batch_norm(channels):
    return rm.BatchNormalize(mode="feature", momentum=0.1, initializer=rm.Constant(1))


def layer_norm(width):
    return rm.LayerNorm()


def max_pool(kernel, stride, padding=0):
    return rm.MaxPool2d(kernel, padding, stride)


def lrn():
    return rm.Lrn(n=5, k=2, a=1e-4, b=0.75)


def dropout(x):
    return rm.dropout(x, 0.5, inference=not use_dropout)


def rows(x):
    return x.reshape(-1, x.shape[-1])


class add_parameter(Module):
    def __init__(self, value):
        self.params.value = rm.Variable(value)

    def forward(self, x):
        return x + self.params.value


class lstm(Module):
    def __init__(self, layers):
        width = layers[0][0].shape[1]
        self.lstm = rm.SequenceLstm(width, len(layers), input_size=(width,))
        for n, pair in enumerate(layers):
            self.lstm.params[f"b{n}"].copy_from(np.zeros((1, 4 * width)))
            for name, w in zip(("w", "wr"), pair, strict=True):
                i, f, g, o = np.split(w, 4)
                self.lstm.params[f"{name}{n}"].copy_from(np.concatenate([g, f, i, o]).T)

    def forward(self, x):
        return self.lstm(x)[0]


def causal_attention(qkv, out, heads):
    layer = rm.MultiHeadAttention(heads, causal=True, input_size=out.shape[1:])
    layer.params.w.copy_from(qkv.T)
    layer.params.wo.copy_from(out.T)
    return layer


class Run:
    """One workload, ready to step. ``precision`` is ``"tf32"``, ``"bfloat16"`` or ``"cpu"``."""

    def __init__(self, workload, precision, model):
        rm.config.set(tf32=True)
        self.model, self.low = model, "bfloat16" if precision == "bfloat16" else None
        lr = RATES[workload.optimizer]
        self.opt = rm.Adam(lr) if workload.optimizer == "adam" else rm.Sgd(lr, 0.9, nesterov=False)
        self.batch = [self._place(array) for array in workload.batch()]

    @staticmethod
    def _place(array):
        if not rm.is_cuda_active():
            return array
        if array.dtype.kind == "i":
            return rm.GPUValue(array, dtype=np.int64)
        if array.ndim == 4:  # Channels-last, as PyTorch's batch is.
            return rm.constant(rm.GPUValue(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))
        return rm.constant(rm.GPUValue(array))

    def _step(self, x, labels):
        with self.model.train(), rm.autocast(self.low):
            loss = rm.softmax_cross_entropy(self.model(x), labels)
        loss.grad().update(self.opt)
        return loss

    def step(self):
        return self._step(*self.batch)

    def captured(self):
        step = rm.capture(self._step)
        for _ in range(4):
            step(*self.batch)
        assert step._captured.misses == 0, "the step is not being replayed"
        return lambda: step(*self.batch)

    def wait(self):
        if rm.is_cuda_active():
            rm.cuda.cuDeviceSynchronize()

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
    if rm.is_cuda_active():
        rm.GPUValue([0.0]).new_array()


def release():
    rm.cuda.release_mem_pool()
