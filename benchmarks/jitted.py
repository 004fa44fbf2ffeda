"""The plain NumPy workloads' training step in JAX, compiled whole."""

import functools
import os

import jax
import optax

from .workloads import RATES

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Other processes share the card.
xp, gradient, constant = jax.numpy, jax.grad, jax.numpy.asarray


def program(loss, **values):
    return loss, values


class Run:
    def __init__(self, model, batch, optimizer, precision):
        (loss, values), rule = model, optax.adamw(RATES[optimizer], weight_decay=0.01)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(values, state, *batch):
            value, gradients = jax.value_and_grad(loss)(values, *batch)
            updates, state = rule.update(gradients, state, values)
            return optax.apply_updates(values, updates), state, value

        self.values, self.batch = jax.device_put((values, batch))
        self.state, self._step = rule.init(self.values), step

    def step(self):
        global _latest
        self.values, self.state, _latest = self._step(self.values, self.state, *self.batch)
        return _latest

    def captured(self):
        return self.step


def start(precision):
    xp.zeros(1).block_until_ready()


def wait():
    _latest.block_until_ready()


def release():
    pass
