"""Plain NumPy programs. Each gives its loss function and the values that it fits."""

import functools
import math

import numpy as np

from .building import workload


@workload(lambda rng, n: tuple(rng.standard_normal((2, n, 3))), 4096, plain=True)
def bodies(nn, new):
    """Gravity between all pairs for four steps, fitting the first velocities and the strength."""

    def loss(p, x, target):
        v = x @ p["flow"]
        for _ in range(4):
            apart = x[None] - x[:, None]
            squared = (apart**2).sum(-1, keepdims=True) + 0.01
            v = v + 0.01 * p["strength"] * (apart / squared**1.5).sum(1) / len(x)
            x = x + 0.01 * v
        return ((x - target) ** 2).mean()

    return nn.program(loss, flow=new.normal(3, 3), strength=np.ones(1, np.float32))


@workload(lambda rng, n: tuple(rng.standard_normal((2, n, n))), 2048, plain=True)
def waves(nn, new, size=2048):
    """The wave equation for 20 steps, fitting the speed at each point."""
    roll = nn.xp.roll

    def loss(p, u, target):
        before, speed = u, p["speed"][: len(u), : len(u)]
        for _ in range(20):
            curvature = roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1) - 4 * u
            u, before = 2 * u - before + 0.1 * speed**2 * curvature, u
        return ((u - target) ** 2).mean()

    return nn.program(loss, speed=1 + new.normal(size, size, scale=0.1))


@workload(lambda rng, n: (rng.uniform(-1, 1, (n, 2)),), 32_768, plain=True)
def burgers(nn, new):
    """A 5 x 128 tanh network for Burgers' equation, with second derivatives by its input."""
    widths = [2, *[128] * 5, 1]

    def loss(p, points):
        def u(x):
            for i in range(5):
                x = nn.xp.tanh(x @ p[f"w{i}"] + p[f"b{i}"])
            return (x @ p["w5"] + p["b5"])[:, 0]

        slopes = nn.gradient(lambda x: u(x).sum())
        bend = nn.gradient(lambda x: slopes(x)[:, 0].sum())(points)[:, 0]
        first = slopes(points)
        return ((first[:, 1] + u(points) * first[:, 0] - 0.01 / math.pi * bend) ** 2).mean()

    weights = {f"w{i}": new.weight(widths[i + 1], widths[i], gain=1.0).T.copy() for i in range(6)}
    biases = {f"b{i}": new.normal(widths[i + 1], scale=0.1) for i in range(6)}
    return nn.program(loss, **weights, **biases)


def _log_sum_exp(xp, x):
    top = xp.amax(x, -1, keepdims=True)
    return top + xp.log(xp.exp(x - top).sum(-1, keepdims=True))


@workload(lambda rng, n: (rng.standard_normal((n, 16)),), 200_000, plain=True)
def mixture(nn, new, parts=32):
    """The likelihood of a mixture of Gaussians."""
    xp, log_sum_exp = nn.xp, functools.partial(_log_sum_exp, nn.xp)

    def loss(p, x):
        z = (x[:, None] - p["means"]) * xp.exp(-p["spreads"])
        densities = -0.5 * (z**2).sum(-1) - p["spreads"].sum(-1)
        return -log_sum_exp(densities + p["shares"] - log_sum_exp(p["shares"])).mean()

    means, spreads = new.normal(parts, 16), new.normal(parts, 16, scale=0.1)
    return nn.program(loss, means=means, spreads=spreads, shares=new.normal(parts))


@workload(lambda rng, n: (rng.standard_normal((40, n, 1)),), 4096, plain=True)
def hidden_markov(nn, new, states=48):
    """The forward algorithm over 40 observations, in logarithms."""
    xp, log_sum_exp = nn.xp, functools.partial(_log_sum_exp, nn.xp)

    def loss(p, series):
        moves = (p["moves"] - log_sum_exp(p["moves"])).T
        seen = -0.5 * ((series - p["means"]) * xp.exp(-p["spreads"])) ** 2 - p["spreads"]
        belief = seen[0]
        for t in range(1, len(series)):
            belief = log_sum_exp(belief[:, None] + moves)[..., 0] + seen[t]
        return -log_sum_exp(belief).mean()

    means, spreads = new.normal(states), new.normal(states, scale=0.1)
    return nn.program(loss, moves=new.normal(states, states), means=means, spreads=spreads)


@workload(lambda rng, n: tuple(rng.uniform(size=(3, n, 3))), 4096, plain=True)
def radiance(nn, new, samples=64):
    """A radiance field: a 4 x 128 network of Fourier features, rendered along rays."""
    xp, widths = nn.xp, [60, *[128] * 4, 4]
    depths = nn.constant(np.linspace(0, 1, samples, dtype=np.float32)[:, None])
    octaves = nn.constant(2 ** np.arange(10, dtype=np.float32))

    def loss(p, origins, directions, pixels):
        angles = (origins[:, None] + depths * directions[:, None])[..., None] * octaves
        x = xp.concatenate([xp.sin(angles), xp.cos(angles)], -1).reshape(len(pixels), samples, -1)
        for i in range(4):
            x = xp.clip(x @ p[f"w{i}"] + p[f"b{i}"], 0, None)
        x = x @ p["w4"] + p["b4"]
        colours, thickness = 1 / (1 + xp.exp(-x[..., :3])), xp.log1p(xp.exp(x[..., 3])) / samples
        shares = xp.exp(thickness - xp.cumsum(thickness, 1)) * (1 - xp.exp(-thickness))
        return (((shares[..., None] * colours).sum(1) - pixels) ** 2).mean()

    weights = {f"w{i}": new.weight(widths[i + 1], widths[i]).T.copy() for i in range(5)}
    biases = {f"b{i}": new.normal(widths[i + 1], scale=0.1) for i in range(5)}
    return nn.program(loss, **weights, **biases)


def fields(rng, n):
    return rng.standard_normal((n, 64 * 64, 3)), rng.standard_normal((n, 64 * 64, 1))


@workload(fields, 32, plain=True)
def fourier_operator(nn, new, width=32, modes=12):
    """Four layers that mix the channels of a 64 x 64 field's lowest frequencies."""
    xp = nn.xp

    def loss(p, x, target):
        h = (x @ p["lift"]).reshape(-1, 64, 64, width)
        for i in range(4):
            low = xp.fft.rfft2(h, None, (1, 2))[:, :modes, :modes]
            low = xp.einsum("bxyi,xyio->bxyo", low, p[f"real{i}"] + 1j * p[f"imag{i}"])
            h = xp.tanh(xp.fft.irfft2(low, (64, 64), (1, 2)) + h @ p[f"w{i}"])
        return (((h @ p["out"]).reshape(target.shape) - target) ** 2).mean()

    values = {"lift": new.normal(3, width), "out": new.normal(width, 1, scale=0.2)}
    for i in range(4):
        real, imag = new.normal(2, modes, modes, width, width, scale=0.1)
        values |= {f"real{i}": real, f"imag{i}": imag, f"w{i}": new.weight(width, width, gain=1)}
    return nn.program(loss, **values)


@workload(lambda rng, n: tuple(rng.standard_normal((2, n, 128 * 128))), 32, plain=True)
def vorticity(nn, new, side=128):
    """Eight spectral steps of a flat, periodic flow, fitting the force that stirs it."""
    fft, rows = nn.xp.fft, np.fft.fftfreq(side, 1 / side).astype(np.float32)[:, None]
    columns = abs(rows[: side // 2 + 1, 0])
    squares = rows**2 + columns**2
    tables = rows, columns, 1 / np.maximum(squares, 1), np.exp(-1e-3 * squares)
    ky, kx, inverse, decay = map(nn.constant, tables)

    def loss(p, start, target):
        w, force = fft.rfft2(start.reshape(-1, side, side)), fft.rfft2(p["force"])
        for _ in range(8):
            stream = w * inverse
            u, v, wx, wy = (fft.irfft2(1j * z) for z in (ky * stream, -kx * stream, kx * w, ky * w))
            w = decay * (w + 0.05 * (force - fft.rfft2(u * wx + v * wy)))
        return ((fft.irfft2(w).reshape(target.shape) - target) ** 2).mean()

    return nn.program(loss, force=new.normal(side, side))
