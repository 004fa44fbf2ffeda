"""TFLOP/s of products and convolutions, and our fused kernels beside cuDNN's."""

import math

import numpy as np
import torch

import renomlike as rm

from .report import figure, markdown
from .timing import milliseconds

PRECISIONS = {"TF32": ("float32", torch.float32), "bfloat16": ("bfloat16", torch.bfloat16)}
PRODUCTS = [(3072, 3072, 32), (3072, 3072, 128), (8192, 8192, 8192)]
# Input channels, output channels, kernel, stride and image size, at batch 128.
CONVOLUTIONS = [(3, 64, 7, 2, 224), (64, 64, 3, 1, 56), (256, 256, 3, 1, 14), (512, 2048, 1, 1, 7)]
CALLS = 5  # Per graph, so that its launch is a small part of a short kernel's time.


def ours(shape, dtype):
    """A random channels-last constant on the device."""
    image = len(shape) == 4
    tensor = torch.randn([shape[axis] for axis in (0, 2, 3, 1)] if image else shape, device="cuda")
    value = rm.constant(rm.from_dlpack(tensor)).astype(dtype)
    return rm.constant(value.transpose(0, 3, 1, 2) if image else value)


def time_ours(work):
    def repeated():
        for _ in range(CALLS):
            for result in work():
                result.get_gpu()  # A pending result that nothing reads is never computed.

    return milliseconds(rm.capture(repeated), rm.cuda.cuDeviceSynchronize, 3, 0.01) / CALLS


def time_peer(work):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        for _ in range(CALLS):
            work()
    return milliseconds(graph.replay, torch.cuda.synchronize, 3, 0.01) / CALLS


def rates(flops, *times):
    return " / ".join(figure(flops / time / 1e9) for time in times)


def product(m, k, n, form, dtype, torch_dtype):
    shapes = [(k, m) if form[0] == "t" else (m, k), (n, k) if form[1] == "t" else (k, n)]

    def operands(make):
        return [make(s).T if f == "t" else make(s) for s, f in zip(shapes, form, strict=True)]

    a, b = operands(lambda shape: ours(shape, dtype))
    p, q = operands(lambda shape: torch.randn(shape, device="cuda", dtype=torch_dtype))
    return rates(2 * m * k * n, time_ours(lambda: [a @ b]), time_peer(lambda: p @ q))


def convolution(inputs, outputs, kernel, stride, size, dtype, torch_dtype):
    shape, out_shape = (128, inputs, size, size), (128, outputs, size // stride, size // stride)
    layer = rm.Conv2d(outputs, kernel, kernel // 2, stride, ignore_bias=True)
    x, w = ours(shape, dtype), ours((outputs, inputs, kernel, kernel), dtype)
    p, q = (
        torch.randn(s, device="cuda", dtype=torch_dtype).to(memory_format=torch.channels_last)
        for s in (shape, w.shape)
    )

    def forward():
        with rm.autocast("bfloat16" if dtype == "bfloat16" else None):
            return [layer(x)]

    peer = time_peer(lambda: torch.nn.functional.conv2d(p, q, None, stride, kernel // 2))
    return rates(2 * math.prod(out_shape) * inputs * kernel**2, time_ours(forward), peer)


def replaced(make, shape, dtype):
    """Milliseconds forward and backward, with our kernels and then with cuDNN's."""
    layer, times = make(), []
    x = ours(shape, dtype).copy()
    x._auto_update = True  # Takes a gradient, with no op in front whose time would count.
    with rm.no_grad():
        dy = ours(layer(x).shape, dtype)

    def work():
        y = layer(x)
        return [y, y.grad(dy).get(x)]

    for fusion in (True, False):
        with rm.config.using(fusion=fusion):
            times.append(figure(time_ours(work)))
    return " / ".join(times)


def main():
    rm.set_cuda_active(True)
    rm.config.set(tf32=True)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    np.random.seed(0)
    rows = [
        [f"{m} x {k} x {n}, {form}", *(product(m, k, n, form, *p) for p in PRECISIONS.values())]
        for m, k, n in PRODUCTS
        for form in ("nn", "tn", "nt")
    ]
    for sizes in CONVOLUTIONS:
        name = "Convolution {0} to {1}, {2}x{2}, stride {3}, on {4}x{4}".format(*sizes)
        rows.append([name, *(convolution(*sizes, *p) for p in PRECISIONS.values())])
    print(markdown(["TFLOP/s, renomlike / PyTorch", *PRECISIONS], rows), end="\n\n", flush=True)

    def norm_and_relu():
        return rm.Sequential([rm.BatchNormalize(mode="feature"), rm.relu])

    layers = {
        "Batch norm and ReLU": norm_and_relu,
        "Max pool 3x3/2": lambda: rm.MaxPool2d(3, 1, 2),
        "Average pool 3x3/2": lambda: rm.AveragePool2d(3, 1, 2),
        "LRN": rm.Lrn,
    }
    rows = [
        [f"{name}, {shape}", *(replaced(make, shape, dtype) for dtype, _ in PRECISIONS.values())]
        for name, make in layers.items()
        for shape in [(128, 64, 56, 56), (8, 16, 8, 8)]
    ]
    print(markdown(["Forward and backward, ms, fused / cuDNN", "float32", "bfloat16"], rows))


if __name__ == "__main__":
    main()
