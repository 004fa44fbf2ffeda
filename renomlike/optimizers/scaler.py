"""Dynamic loss scaling, for training in float16."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..base.dtypes import FLOAT32, FLOAT64, promote
from ..base.types import Array, CupyArray
from ..core import Grads, Node
from ..core.node import DECAY_LATER
from ..cuda import arrays, runtime
from ..cuda.gpuvalue import GPUValue
from ..cuda.kernels import multi_tensor
from ..cuda.lowering import fusion
from ..cuda.lowering.scalars import code_of
from ..cuda.runtime import compiler
from ..expr.trace import Symbol
from ..layers.model import undo
from ..layers.parametrized import positive
from . import checks, formulas, real_parts
from .base import Optimizer, guard
from .rule_optimizer import RuleOptimizer


@functools.cache
def scale_macros() -> str:
    names = "finite", "scale", "streak", "skipped", "growth", "backoff", "interval"
    results = formulas.next_scale(*map(Symbol, names))
    lines = [f"state[{j}] = {code_of(value)};" for j, value in enumerate(results)]
    return compiler.define(NEXT_SCALE=" ".join(lines))


class LossScaler:
    """Keeps small float16 gradients from vanishing, and skips the steps in which they overflow.

    Write ``scaler.scale(loss).grad().update(scaler)``. The backward pass runs multiplied by the
    scale, and its results are divided again, so the `Grads` holds the true gradients. If one of
    them is not finite, the update changes no weight and no optimizer state. With a built-in
    optimizer none of this waits for the GPU.

    Args:
        optimizer: What makes the updates. ``scaler.lr`` and the like are its settings.
        initial_scale: The scale to start from.
        growth: What multiplies the scale after ``interval`` good steps in a row.
        backoff: What multiplies it after a skipped step.
        interval: See ``growth``.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> scaler = rm.LossScaler(rm.Sgd(lr=0.25, momentum=0))
        >>> scaler.scale(rm.sum(w * w)).grad().update(scaler)
        >>> w
        Variable([0.5, 1. ], dtype=float32)
    """

    _guarded_in_capture = ("optimizer",)
    _SETTINGS = "growth", "backoff", "interval"

    def __init__(
        self,
        optimizer: Optimizer,
        initial_scale: float = 65536.0,
        growth: float = 2.0,
        backoff: float = 0.5,
        interval: int = 2000,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"LossScaler: needs an optimizer such as rm.Adam(), not {optimizer!r}; "
                "derive your own from rm.Optimizer"
            )
        self.optimizer = optimizer
        self.growth, self.backoff, self.interval = growth, backoff, interval
        # The scale, the run of good steps and the number of skipped ones, on either device.
        self._state: CupyArray = np.array(
            [checks.number(self, "initial_scale", initial_scale), 0, 0]
        )
        self._moved: dict[int, undo.Pairs] = {}  # The statistics that this step has moved.
        undo.scalers.add(self)

    def _is_setting(self, name: str) -> bool:
        optimizer = vars(self).get("optimizer")
        public = optimizer._public() if isinstance(optimizer, RuleOptimizer) else ()
        return optimizer is not None and name.removeprefix("_") in ("lr", *public)

    def __getattr__(self, name: str) -> Any:
        if self._is_setting(name):
            return getattr(self.optimizer, name)
        if name in self._SETTINGS:
            guard(self, LossScaler._settings)
            return getattr(self, f"_{name}")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_setting(name):
            setattr(self.optimizer, name, value)
        elif name in self._SETTINGS:
            check = positive if name == "interval" else checks.number
            super().__setattr__(f"_{name}", check(self, name, value))
        else:
            super().__setattr__(name, value)

    @property
    def loss_scale(self) -> float:
        """The present scale. Reading it waits for the GPU."""
        return float(self._read()[0])

    @property
    def skipped(self) -> int:
        """How many steps were skipped so far. Reading it waits for the GPU."""
        return int(self._read()[2])

    def scale(self, loss: Node) -> "ScaledLoss":
        """The loss, as an object whose ``grad()`` runs the backward pass scaled."""
        if not isinstance(loss, Node):
            raise TypeError(f"LossScaler.scale: needs the loss Node, not {type(loss).__name__}")
        return ScaledLoss(self, loss)

    def flush(self) -> None:
        """The ``flush`` of a built-in optimizer, skipped like any update if it overflowed."""
        if isinstance(self.optimizer, RuleOptimizer):
            self._state_on(runtime.active)
            self.optimizer._flush(self)

    def _read(self) -> np.ndarray:
        return arrays.to_device(self._state, False)

    def _write(self, values: np.ndarray) -> None:
        if runtime.on_device(self._state):
            self._state.set(np.array(values, FLOAT64))
        else:
            self._state = np.array(values, FLOAT64)

    def _state_on(self, on_gpu: bool) -> Array:
        if runtime.on_device(self._state) != on_gpu:
            self._state = runtime.lasting(lambda: arrays.to_device(self._state, on_gpu))
            if not on_gpu:
                runtime.invalidate_graphs()
        return self._state

    def _settings(self) -> tuple[float, ...]:
        return float(self._growth), float(self._backoff), float(self._interval)

    def _update(self, nodes: Sequence[Node], gradients: Sequence[Array]) -> None:
        guard(self, LossScaler._settings)
        self._state_on(runtime.active)
        if not nodes:  # There is no step to skip, so what the batch did stands.
            for now, before in self._take_moved():
                before.copy_from(now)
        self.optimizer._update(nodes, gradients, self)

    def _adjust_on_host(self, norm: float) -> bool:
        finite = math.isfinite(norm)
        self._write(np.array(formulas.next_scale(finite, *self._read(), *self._settings())))
        for now, before in self._take_moved():
            target, source = (before, now) if finite else (now, before)
            target.copy_from(source)
        return finite

    def _take_moved(self) -> undo.Pairs:
        moved, self._moved = self._moved, {}
        return [pair for pairs in moved.values() for pair in pairs]

    def _adjust_on_device(self, norm: Array, rows: Array) -> None:
        arguments = self._state, norm, rows, *self._settings()
        multi_tensor.launch_one_thread("adjust_scale", scale_macros(), *arguments)
        for pair in self._take_moved():
            now, before = (variable._begin_device_write() for variable in pair)
            multi_tensor.keep_or_undo(now, before, norm, rows)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": self._read(), "_moved": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _moved={})
        undo.scalers.add(self)


class ScaledLoss:
    """What `LossScaler.scale` returns. Do any arithmetic on the loss before scaling it."""

    def __init__(self, scaler: LossScaler, loss: Node) -> None:
        self._scaler, self._loss = scaler, loss

    def grad(
        self, *, detach_graph: bool = True, weight_decay: float | None = None, **kwargs: Any
    ) -> Grads:
        """As `Node.grad`. The gradients are the true ones, unless they overflowed."""
        if self._loss.size != 1 or kwargs.keys() & {"initial", "create_graph"}:
            raise ValueError(
                "LossScaler: grad() takes neither initial nor create_graph, and needs a loss of "
                f"one element (this one is {self._loss.shape}); scale only the final loss"
            )
        on_gpu = runtime.active
        scale = self._scaler._state_on(on_gpu)[:1].reshape(())
        with np.errstate(over="ignore", invalid="ignore"):
            initial = GPUValue._wrap(scale) if on_gpu else scale
            grads = self._loss.grad(initial, detach_graph, DECAY_LATER, **kwargs)
            nodes = list(grads._nodes.values())
            self._scaler._moved |= undo.moved_with(nodes)
            gradients = [real_parts.split(arrays.to_device(grads._raw(n), on_gpu)) for n in nodes]
            if on_gpu:
                inverse = fusion.force(fusion.defer(np.reciprocal, (scale,), (), FLOAT64))
                gradients = multi_tensor.scaled(gradients, inverse)
            else:
                gradients = [np.asarray(g / scale, promote(g.dtype, FLOAT32)) for g in gradients]
            for node, gradient in zip(nodes, gradients, strict=True):
                grads._keep(node, real_parts.join(gradient, node))
            grads._decay(weight_decay)
        return grads
