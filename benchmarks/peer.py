"""The workloads' layers and training step in tuned PyTorch."""

import torch
from torch.nn import functional

from .workloads import RATES

Module = torch.nn.Module
relu, gelu = functional.relu, functional.gelu
use_dropout = True


class _Function(Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def chain(*layers):
    return torch.nn.Sequential(*(f if isinstance(f, Module) else _Function(f) for f in layers))


def _with(layer, **weights):
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter.copy_(
                torch.from_numpy(weights[name])
            ) if name in weights else parameter.zero_()
    return layer


def dense(w):
    return _with(torch.nn.Linear(*w.shape[::-1]), weight=w)


def conv(w, stride, padding, bias):
    layer = torch.nn.Conv2d(w.shape[1], w.shape[0], w.shape[2:], stride, padding, bias=bias)
    return _with(layer, weight=w)


def lookup(w):
    return _with(torch.nn.Embedding(*w.shape), weight=w)


batch_norm, layer_norm, max_pool = torch.nn.BatchNorm2d, torch.nn.LayerNorm, torch.nn.MaxPool2d


def lrn():
    return torch.nn.LocalResponseNorm(5, alpha=5e-4, beta=0.75, k=2)


def dropout(x):
    return functional.dropout(x, 0.5, use_dropout)


def flatten(x):
    return x.flatten(1)


def rows(x):
    return x.flatten(0, 1)


def global_average(x):
    return functional.adaptive_avg_pool2d(x, 1).flatten(1)


class add_parameter(Module):
    def __init__(self, value):
        super().__init__()
        self.value = torch.nn.Parameter(torch.from_numpy(value))

    def forward(self, x):
        return x + self.value


class lstm(Module):
    def __init__(self, layers):
        super().__init__()
        width = layers[0][0].shape[1]
        weights = {
            f"weight_{kind}h_l{n}": w
            for n, pair in enumerate(layers)
            for kind, w in zip("ih", pair, strict=True)
        }
        self.lstm = _with(torch.nn.LSTM(width, width, len(layers), batch_first=True), **weights)

    def forward(self, x):
        return self.lstm(x)[0]


class causal_attention(Module):
    def __init__(self, qkv, out, heads):
        super().__init__()
        self.qkv, self.out, self.heads = dense(qkv), dense(out), heads

    def forward(self, x):
        n, steps, width = x.shape
        parts = self.qkv(x).split(width, 2)
        q, k, v = (part.view(n, steps, self.heads, -1).transpose(1, 2) for part in parts)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).reshape(n, steps, width))


class Run:
    """One workload, ready to step. ``precision`` is ``"tf32"``, ``"bfloat16"`` or ``"cpu"``."""

    def __init__(self, workload, precision, model):
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        self.workload, self.low = workload, precision == "bfloat16"
        self.device = "cpu" if precision == "cpu" else "cuda"
        self.model = model.to(self.device, memory_format=torch.channels_last)
        self.x, self.labels = (torch.from_numpy(a).to(self.device) for a in workload.batch())
        if self.x.ndim == 4:
            self.x = self.x.contiguous(memory_format=torch.channels_last)
        self.opt = self._optimizer(capturable=False)

    def _optimizer(self, capturable):
        parameters, lr = self.model.parameters(), RATES[self.workload.optimizer]
        if self.workload.optimizer == "adam":
            return torch.optim.Adam(parameters, lr, fused=True, capturable=capturable)
        return torch.optim.SGD(parameters, lr, momentum=0.9, fused=True)

    def _loss(self):
        return functional.cross_entropy(self.model(self.x), self.labels)

    def step(self):
        self.opt.zero_grad(set_to_none=True)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.low, cache_enabled=False):
            loss = self._loss()
        loss.backward()
        self.opt.step()
        return loss.detach()

    def compile(self):
        self._loss = torch.compile(self._loss, fullgraph=True)

    def captured(self):
        self.opt = self._optimizer(capturable=True)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def peak_bytes(self):
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated()


def start(precision):
    """Load the libraries and open the device, which is no part of the first step."""
    torch.optim.SGD([torch.zeros(1, device="cpu" if precision == "cpu" else "cuda")])


def release():
    torch.cuda.empty_cache()
