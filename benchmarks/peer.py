"""The workloads' layers and training step in tuned PyTorch."""

import torch
from torch.nn import functional

from .workloads import RATES

xp, Module, several = torch, torch.nn.Module, torch.nn.ModuleList
relu, relu6, gelu, silu = functional.relu, functional.relu6, functional.gelu, functional.silu
sigmoid, softmax = torch.sigmoid, torch.softmax
cross_entropy, embed = functional.cross_entropy, functional.embedding
binary_cross_entropy = functional.binary_cross_entropy_with_logits
use_dropout, device = True, "cpu"


class _Function(Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def chain(*layers):
    return torch.nn.Sequential(*(f if isinstance(f, Module) else _Function(f) for f in layers))


def parameter(value):
    return torch.nn.Parameter(torch.from_numpy(value))


def _with(layer, **weights):
    layer = layer.to_empty(device="cpu")
    for name, weight in layer.named_parameters():
        weight.data = torch.from_numpy(weights[name]) if name in weights else weight.data.zero_()
    return layer


def dense(w, bias=True):
    return _with(torch.nn.Linear(*w.shape[::-1], bias, "meta"), weight=w)


def conv(w, stride, padding, bias, groups):
    sizes = w.shape[1] * groups, len(w), w.shape[2:], stride, padding
    return _with(torch.nn.Conv2d(*sizes, groups=groups, bias=bias, device="meta"), weight=w)


def lookup(w):
    return _with(torch.nn.Embedding(*w.shape), weight=w)


batch_norm, layer_norm, max_pool = torch.nn.BatchNorm2d, torch.nn.LayerNorm, torch.nn.MaxPool2d


def group_norm(channels):
    return torch.nn.GroupNorm(32, channels)


def lrn():
    return torch.nn.LocalResponseNorm(5, alpha=5e-4, beta=0.75, k=2)


def dropout(x):
    return functional.dropout(x, 0.5, use_dropout)


def flatten(x):
    return x.flatten(1)


def global_average(x):
    return functional.adaptive_avg_pool2d(x, 1).flatten(1)


def leaky_relu(x):
    return functional.leaky_relu(x, 0.2)


def upsample(x):
    return functional.interpolate(x, scale_factor=2)


def attention(q, k, v, causal):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def index_add(x, index, values):
    return x.index_add_(0, index, values)


def gradient(function):
    """Autograd is quicker in eager mode, but only ``torch.func`` compiles to second order."""

    def slope(x):
        if torch.compiler.is_compiling():
            return torch.func.grad(function)(x)
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, create_graph=True)[0]

    return slope


class program(Module):
    def __init__(self, loss, **values):
        super().__init__()
        self.loss = loss
        self.params = torch.nn.ParameterDict({name: parameter(v) for name, v in values.items()})

    def forward(self, *batch):
        return self.loss(self.params, *batch)


class lstm_cell(Module):
    def __init__(self, w, wr):
        super().__init__()
        self.cell = _with(torch.nn.LSTMCell(w.shape[1], wr.shape[1]), weight_ih=w, weight_hh=wr)
        self.state = None

    def truncate(self):
        self.state = None

    def forward(self, x):
        self.state = self.cell(x, self.state)
        return self.state[0]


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


class self_attention(Module):
    def __init__(self, qkv, out, heads, causal):
        super().__init__()
        self.qkv, self.out, self.heads, self.causal = dense(qkv), dense(out), heads, causal

    def forward(self, x):
        n, steps, width = x.shape
        parts = self.qkv(x).split(width, 2)
        q, k, v = (part.view(n, steps, self.heads, -1).transpose(1, 2) for part in parts)
        y = attention(q, k, v, self.causal)
        return self.out(y.transpose(1, 2).reshape(n, steps, width))


def place(array):
    tensor = torch.from_numpy(array).to(device)
    return tensor.contiguous(memory_format=torch.channels_last) if array.ndim == 4 else tensor


constant = place


class Run:
    """One workload, ready to step. ``precision`` is ``"tf32"``, ``"bfloat16"`` or ``"cpu"``."""

    def __init__(self, model, batch, optimizer, precision):
        self.model = self.loss = model.to(device, memory_format=torch.channels_last)
        self.batch, self.rule, self.low = [*map(place, batch)], optimizer, precision == "bfloat16"
        self.opt = self._optimizer(capturable=False)

    def _optimizer(self, capturable):
        parameters, lr = self.model.parameters(), RATES[self.rule]
        if self.rule == "momentum":
            return torch.optim.SGD(parameters, lr, momentum=0.9, fused=True)
        rule = torch.optim.Adam if self.rule == "adam" else torch.optim.AdamW
        return rule(parameters, lr, fused=True, capturable=capturable)

    def step(self):
        self.opt.zero_grad(set_to_none=True)
        with torch.autocast(device, torch.bfloat16, enabled=self.low, cache_enabled=False):
            loss = self.loss(*self.batch)
        loss.backward()
        self.opt.step()
        return loss.detach()

    def compile(self):
        self.loss = torch.compile(self.model, fullgraph=True)

    def captured(self):
        self.opt = self._optimizer(capturable=True)
        for _ in range(3):
            self.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            self.step()
        return graph.replay

    def peak_bytes(self):
        torch.cuda.reset_peak_memory_stats()
        self.step()
        return torch.cuda.max_memory_allocated()


def start(precision):
    """Load the libraries and open the device, which is no part of the first step."""
    global device
    device = "cpu" if precision == "cpu" else "cuda"
    if device == "cuda":  # The default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    torch.optim.SGD([torch.zeros(1, device=device)])


def wait():
    if device == "cuda":
        torch.cuda.synchronize()


def release():
    torch.cuda.empty_cache()
