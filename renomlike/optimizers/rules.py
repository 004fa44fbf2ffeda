"""The built-in optimizers. Their formulas are in `formulas`."""

import math
from typing import Any, ClassVar

import numpy as np

from ..base.types import Array
from . import formulas
from .rule_optimizer import RuleOptimizer


def _log(decay: float) -> float:
    return math.log(decay) if decay else -math.inf


def _correction(t: Any, log_decay: Any) -> Array:
    """``1 - decay**t``, accurate in float32 for a decay near 1."""
    return -np.expm1(t * log_decay)


class Sgd(RuleOptimizer):
    """Gradient descent with momentum, Nesterov's by default.

    ``v = momentum * v + lr * G``. The step is ``momentum * v + lr * G`` with the new ``v``, or
    ``v`` itself without ``nesterov``.

    Args:
        lr: The learning rate. Like each other argument, it can be assigned between steps, as in
            ``opt.lr = 0.01``.
        momentum: How much of ``v`` is kept.
        nesterov: Whether to look ahead.
        **options: What every built-in optimizer takes. ``weight_decay`` adds that times each
            weight to its gradient. ``schedule`` maps the number of updates so far to a factor for
            ``lr``. ``clip_norm`` limits the joint norm of the gradients, and ``clip_value`` each
            element. ``accumulate=n`` updates on every n-th call, with the mean gradient.
            ``stochastic_rounding`` rounds weights that are kept in 16 bits without bias.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> rm.sum(w * w).grad().update(rm.Sgd(lr=0.25, momentum=0))
        >>> w
        Variable([0.5, 1. ], dtype=float32)
    """

    _rule, _slots = staticmethod(formulas.sgd), 1
    _SETTINGS: ClassVar[tuple[str, ...]] = "lr", "momentum", "nesterov"
    _momentum, _nesterov = 0.4, True

    def __init__(
        self, lr: float = 0.1, momentum: float = 0.4, nesterov: bool = True, **options: Any
    ) -> None:
        self._lr, self._momentum, self._nesterov = lr, momentum, nesterov
        super().__init__(**options)

    def _coefficients(self, lr: float, momentum: float, nesterov: float) -> tuple[float, ...]:
        return (lr, momentum, momentum, 1.0) if nesterov else (lr, momentum, 1.0, 0.0)


class ClampedSgd(Sgd):
    """Nesterov's step of `Sgd`, clipped to ``[minimum, maximum]``. The velocity is not clipped.

    Example:
        >>> w = rm.Variable([1.0, 200.0])
        >>> rm.sum(w * w).grad().update(rm.ClampedSgd(lr=0.25, momentum=0, maximum=1))
        >>> w
        Variable([  0.5, 199. ], dtype=float32)
    """

    _rule = staticmethod(formulas.clamped_sgd)
    _SETTINGS = "lr", "momentum", "minimum", "maximum"

    def __init__(
        self,
        lr: float = 0.1,
        momentum: float = 0.4,
        minimum: float = -1e4,
        maximum: float = 1e4,
        **options: object,
    ) -> None:
        self._minimum, self._maximum = minimum, maximum
        super().__init__(lr, momentum, True, **options)

    def _coefficients(
        self, lr: float, momentum: float, minimum: float, maximum: float
    ) -> tuple[float, ...]:
        if minimum > maximum:
            raise ValueError(f"ClampedSgd: minimum {minimum} is above maximum {maximum}; swap them")
        return *super()._coefficients(lr, momentum, True), minimum, maximum


class Adagrad(RuleOptimizer):
    """``r += G**2``; the step is ``lr * G / (sqrt(r) + epsilon)``. See `Sgd` for the options.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> rm.sum(w * w).grad().update(rm.Adagrad(lr=0.5))
        >>> w
        Variable([0.5, 1.5], dtype=float32)
    """

    _rule, _slots = staticmethod(formulas.adagrad), 1
    _SETTINGS = "lr", "epsilon"

    def __init__(self, lr: float = 0.01, epsilon: float = 1e-8, **options: Any) -> None:
        self._lr, self._epsilon = lr, epsilon
        super().__init__(**options)


class Rmsprop(RuleOptimizer):
    """Gradient descent scaled by a running root mean square. See `Sgd` for the options.

    ``r = g * r + (1 - g) * G**2`` and ``v = momentum * v + G / (sqrt(r) + epsilon)``; the step is
    ``lr * v``. As in ReNom, ``running_average`` has no effect.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> rm.sum(w * w).grad().update(rm.Rmsprop(lr=0.25, g=0.75))
        >>> w
        Variable([0.5, 1.5], dtype=float32)
    """

    _rule, _slots = staticmethod(formulas.rmsprop), 2
    _SETTINGS = "lr", "g", "epsilon", "momentum"

    def __init__(
        self,
        lr: float = 0.001,
        g: float = 0.9,
        epsilon: float = 1e-8,
        running_average: object = 1,
        momentum: float = 0.0,
        **options: Any,
    ) -> None:
        self._lr, self._g, self._epsilon, self._momentum = lr, g, epsilon, momentum
        super().__init__(**options)

    def _coefficients(
        self, lr: float, g: float, epsilon: float, momentum: float
    ) -> tuple[float, ...]:
        return lr, g, 1 - g, epsilon, momentum


class Adadelta(RuleOptimizer):
    """Steps sized by the ratio of two running averages. See `Sgd` for the options.

    ``r = dr * r + (1 - dr) * G**2``; ``d = G * sqrt((s + epsilon) / (r + epsilon))``; then
    ``s = dr * s + (1 - dr) * d**2``. The step is ``lr * d``.

    Example:
        >>> w = rm.Variable([1.0])
        >>> rm.sum(w * w).grad().update(rm.Adadelta(dr=0.25, epsilon=1))
        >>> w
        Variable([0.], dtype=float32)
    """

    _rule, _slots = staticmethod(formulas.adadelta), 2
    _SETTINGS = "lr", "dr", "epsilon"

    def __init__(
        self, dr: float = 0.95, epsilon: float = 1e-8, lr: float = 1.0, **options: Any
    ) -> None:
        self._lr, self._dr, self._epsilon = lr, dr, epsilon
        super().__init__(**options)

    def _coefficients(self, lr: float, dr: float, epsilon: float) -> tuple[float, ...]:
        return lr, dr, 1 - dr, epsilon


class Adam(RuleOptimizer):
    """Adam. As in ReNom, ``g`` is β₂ and comes before ``b``, β₁. See `Sgd` for the options.

    ``m = b * m + (1 - b) * G`` and ``r = g * r + (1 - g) * G**2``. A Variable's t-th step is
    ``lr * m / (1 - b**t) / (sqrt(r / (1 - g**t)) + epsilon)``.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> rm.sum(w * w).grad().update(rm.Adam(lr=0.5))
        >>> w.as_ndarray().round(4)
        array([0.5, 1.5], dtype=float32)
    """

    _rule, _slots = staticmethod(formulas.adam), 2
    _SETTINGS = "lr", "g", "b", "epsilon"

    def __init__(
        self,
        lr: float = 0.001,
        g: float = 0.999,
        b: float = 0.9,
        epsilon: float = 1e-8,
        **options: Any,
    ) -> None:
        self._lr, self._g, self._b, self._epsilon = lr, g, b, epsilon
        super().__init__(**options)

    def _coefficients(self, lr: float, g: float, b: float, epsilon: float) -> tuple[float, ...]:
        return lr, epsilon, _log(b), _log(g), b, 1 - b, g, 1 - g

    @staticmethod
    def _at_step(t: Any, lr: Any, epsilon: Any, log_b: Any, log_g: Any, *rest: Any) -> tuple:
        root = np.sqrt(_correction(t, log_g))
        return lr * root / _correction(t, log_b), epsilon * root, *rest


class AdamW(Adam):
    """`Adam` with decoupled weight decay: the step gains ``lr * weight_decay * w``.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> rm.sum(w * w).grad().update(rm.AdamW(lr=0.5, weight_decay=0.5))
        >>> w.as_ndarray().round(4)
        array([0.25, 1.  ], dtype=float32)
    """

    _decoupled = True

    def __init__(
        self,
        lr: float = 0.001,
        g: float = 0.999,
        b: float = 0.9,
        epsilon: float = 1e-8,
        weight_decay: float = 0.01,
        **options: object,
    ) -> None:
        super().__init__(lr, g, b, epsilon, weight_decay=weight_decay, **options)


class Adamax(RuleOptimizer):
    """Adam with a running maximum in place of the root mean square. See `Sgd` for the options.

    ``m = beta1 * m + (1 - beta1) * G`` and ``u = max(beta2 * u, abs(G))``. A Variable's t-th step
    is ``alpha * m / (1 - beta1**t) / (u + epsilon)``. ``_alpha`` and ``_lr`` are the same setting.

    Example:
        >>> w = rm.Variable([1.0, 2.0])
        >>> rm.sum(w * w).grad().update(rm.Adamax(alpha=0.5))
        >>> w.as_ndarray().round(4)
        array([0.5, 1.5], dtype=float32)
    """

    _rule, _slots = staticmethod(formulas.adamax), 2
    _SETTINGS = "lr", "beta1", "beta2", "epsilon"
    _ALIASES = ("alpha",)

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **options: Any,
    ) -> None:
        self._lr, self._beta1, self._beta2, self._epsilon = alpha, beta1, beta2, epsilon
        super().__init__(**options)

    @property
    def _alpha(self) -> float:
        return self._lr

    @_alpha.setter
    def _alpha(self, value: float) -> None:
        self._lr = value

    def _coefficients(
        self, lr: float, beta1: float, beta2: float, epsilon: float
    ) -> tuple[float, ...]:
        return lr, _log(beta1), epsilon, beta1, 1 - beta1, beta2

    @staticmethod
    def _at_step(t: Any, lr: Any, log_beta1: Any, *rest: Any) -> tuple:
        return lr / _correction(t, log_beta1), *rest


BUILT_IN = Sgd, ClampedSgd, Adagrad, Rmsprop, Adadelta, Adam, AdamW, Adamax
