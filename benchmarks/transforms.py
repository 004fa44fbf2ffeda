"""Times the function transforms: beside autograd and PyTorch, or with --gpu captured beside JAX."""

import argparse
import functools
import os
import time
from types import SimpleNamespace

import numpy as np

import renomlike as rm

from . import timing


def likelihood(lib, rng, gpu):
    """The gradient of a logistic regression's likelihood."""
    xp, rows = lib.xp, 1_000_000 if gpu else 10_000

    def cost(w, x, y):
        z = x @ w
        return xp.sum(xp.log1p(xp.exp(z)) - y * z) + xp.sum(w**2)

    x = rng.standard_normal((rows, 50))
    return lib.grad(cost), (0.1 * rng.standard_normal(50), x, 1.0 * (x[:, 0] > 0))


def hessian(lib, rng, gpu):
    """The Hessian of a Student-t regression with a scale, in 51 parameters."""
    xp, rows = lib.xp, 100_000 if gpu else 2_000

    def cost(p, x, y):
        z = (y - x @ p[1:]) * xp.exp(-p[0])
        return xp.sum(2.5 * xp.log1p(z**2 / 4) + p[0])

    x = rng.standard_normal((rows, 50))
    return lib.hessian(cost), (0.1 * rng.standard_normal(51), x, rng.standard_normal(rows))


def integrator(lib, rng, gpu):
    """The gradient through 300 Runge-Kutta steps of predators and prey."""
    xp, systems = lib.xp, 4096 if gpu else 1

    def miss(p, state):
        def rate(s):
            return xp.stack([s[0] * (p[0] - p[1] * s[1]), s[1] * (p[2] * s[0] - p[3])])

        def step(s):
            k1 = rate(s)
            k2 = rate(s + 0.005 * k1)
            k3 = rate(s + 0.005 * k2)
            k4 = rate(s + 0.01 * k3)
            return s + 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        return xp.sum((lib.repeat(step, 300, state) - 1) ** 2)

    return lib.grad(miss), (rng.uniform(0.5, 1.5, 4), rng.uniform(0.5, 1.5, (2, systems)))


def per_sample(lib, rng, gpu):
    """Each sample's gradient of a network with two hidden layers."""
    xp, (rows, width) = lib.xp, (1024, 256) if gpu else (128, 64)

    def loss(weights, x, y):
        for w in weights[:-1]:
            x = xp.tanh(x @ w)
        return xp.sum((x @ weights[-1] - y) ** 2)

    weights = [rng.standard_normal((width, n)) / width**0.5 for n in (width, width, 10)]
    batch = rng.standard_normal((rows, width)), rng.standard_normal((rows, 10))
    return lib.per_sample(loss), (weights, *batch)


PROBLEMS = likelihood, hessian, integrator, per_sample


def _repeat(step, count, state):
    return functools.reduce(lambda s, _: step(s), range(count), state)


def _library(xp, grad, hessian, vmap, place=np.asarray, **others):
    defaults = {
        "per_sample": lambda loss: vmap(grad(loss), (None, 0, 0)),
        "repeat": _repeat,
        "prepare": lambda function: function,
        "wait": lambda: None,
    }
    return SimpleNamespace(xp=xp, grad=grad, hessian=hessian, place=place, **defaults | others)


def on_the_cpu():
    import autograd
    import autograd.numpy
    import torch

    def looped(gradient, _):
        def each(weights, *batch):
            found = [gradient(weights, *sample) for sample in zip(*batch, strict=True)]
            return [np.stack(parts) for parts in zip(*found, strict=True)]

        return each

    def torch_grad(f):  # Quicker than torch.func.grad.
        def gradient(p, *rest):
            p = p.detach().requires_grad_()
            return torch.autograd.grad(f(p, *rest), p)[0]

        return gradient

    func = torch.func
    return {
        "renomlike": _library(np, rm.grad, rm.hessian, rm.vmap),
        "autograd": _library(autograd.numpy, autograd.grad, autograd.hessian, looped),
        "PyTorch": _library(
            torch,
            torch_grad,
            func.hessian,
            func.vmap,
            torch.from_numpy,
            per_sample=lambda loss: func.vmap(func.grad(loss), (None, 0, 0)),
        ),
    }


def on_the_gpu():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    rm.set_cuda_active(True)
    rm.config.set(tf32=True)
    latest = []

    def jitted(function):
        function = jax.jit(function)

        def run(*arguments):
            latest[:] = [function(*arguments)]
            return latest[0]

        return run

    return {
        "renomlike": _library(
            *(np, rm.grad, rm.hessian, rm.vmap),
            lambda array: rm.constant(rm.GPUValue(array.astype(np.float32))),
            prepare=rm.capture,
            wait=rm.cuda.cuDeviceSynchronize,
        ),
        "JAX": _library(
            *(jax.numpy, jax.grad, jax.hessian, jax.vmap, jax.numpy.asarray),
            repeat=lambda step, count, state: jax.lax.fori_loop(
                0, count, lambda _, s: step(s), state
            ),
            prepare=jitted,
            wait=lambda: jax.block_until_ready(latest),
        ),
    }


def measure(problem, lib, gpu):
    """Milliseconds, and the first array of the result."""
    function, arguments = problem(lib, np.random.default_rng(0), gpu)
    placed = [[*map(lib.place, a)] if isinstance(a, list) else lib.place(a) for a in arguments]
    run = functools.partial(lib.prepare(function), *placed)
    time.sleep(timing.SPIN)
    for _ in range(5 if gpu else 1):
        result = run()
    first = result[0] if isinstance(result, list) else result
    return timing.milliseconds(run, lib.wait, 5, 0.05), np.asarray(rm.to_value(first))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=[each.__name__ for each in PROBLEMS])
    parser.add_argument("--gpu", action="store_true")
    arguments = parser.parse_args()
    libraries = on_the_gpu() if arguments.gpu else on_the_cpu()
    print(f"| ms | {' | '.join(libraries)} |", "|---" * (1 + len(libraries)) + "|", sep="\n")
    for problem in (each for each in PROBLEMS if each.__name__ in arguments.problems):
        rows = [measure(problem, lib, arguments.gpu) for lib in libraries.values()]
        print(f"| {problem.__name__} | {' | '.join(f'{ms:.3g}' for ms, _ in rows)} |", flush=True)
        margin = (1e-2 if arguments.gpu else 1e-9) * np.abs(rows[0][1]).max()
        for _, result in rows[1:]:
            np.testing.assert_allclose(result, rows[0][1], 0, margin)


if __name__ == "__main__":
    main()
