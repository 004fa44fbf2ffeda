"""Reading and assigning an optimizer's settings by name."""

import functools
import inspect
import itertools
import operator
from numbers import Real
from typing import Any, ClassVar

from ..base.warnings import warn
from ..cuda import runtime
from ..layers.parametrized import positive
from . import checks
from .base import Optimizer, guard

_reader = functools.cache(operator.attrgetter)  # A guard is known by its function.
_OPTIONS = "schedule", "clip_norm", "accumulate", "stochastic_rounding"
_NAMES_ELSEWHERE = frozenset(
    """
    learning_rate alpha momentum nesterov g b beta1 beta2 beta_1 beta_2 betas rho dr eps epsilon
    """.split()
)


class WithSettings(Optimizer):
    """A setting ``x`` is kept as ``_x``, can be assigned by either name, and is read each time."""

    _SETTINGS: ClassVar[tuple[str, ...]]  # The rule's own, from ``lr`` on.
    _ALIASES: ClassVar[tuple[str, ...]] = ()

    def _overrides_hooks(self) -> bool:
        """Whether a user's subclass computes the steps."""
        raise NotImplementedError

    def _names(self) -> tuple[str, ...]:
        """The settings that a group can have of its own."""
        return "weight_decay", "clip_value", *self._SETTINGS

    def _public(self) -> list[str]:
        """The settings beside ``lr`` that can be assigned without an underscore."""
        # A subclass that computes its own steps may have its own ``weight_decay``, say.
        names = self._SETTINGS if self._overrides_hooks() else (*self._names(), *_OPTIONS)
        return [name for name in (*names, *self._ALIASES) if name != "lr"]

    def _lacks(self, name: str, outcome: str = "") -> str:
        known = ", ".join(self._public())
        return f"{type(self).__name__} has no setting {name}{outcome}; its settings are lr, {known}"

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._public():
            guard(self, _reader(f"_{name}"))  # The step may compute with it.
            return getattr(self, f"_{name}")
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name[0] != "_" and not hasattr(type(self), name):
            if name in self._public() and (isinstance(value, Real) or not self._overrides_hooks()):
                self._check_setting(name, value)
                vars(self).pop(name, None)
                name = f"_{name}"
            elif name in _NAMES_ELSEWHERE and not self._overrides_hooks():
                warn(self._lacks(name, ", so assigning it changes nothing"))
            elif name in (*self._names(), *_OPTIONS) and not self._mentions(name):
                warn(
                    f"{type(self).__name__} computes its own steps, so assigning {name} changes "
                    f"nothing; pass it to the constructor, or assign _{name}"
                )
        if runtime.local.watch is not None and name[0] == "_" and name[1:] in self._names():
            # A replay assigns it too, as other code may have changed it since.
            runtime.each_step(functools.partial(object.__setattr__, self, name, value))
        else:
            object.__setattr__(self, name, value)

    def _mentions(self, name: str) -> bool:
        """Whether a subclass's own methods use an attribute of this name."""
        kinds = itertools.takewhile(lambda kind: "_rule" not in vars(kind), type(self).__mro__)
        methods = [f for kind in kinds for f in vars(kind).values() if inspect.isfunction(f)]
        return any(name in inspect.unwrap(method).__code__.co_names for method in methods)

    def _check_setting(self, name: str, value: object) -> None:
        if name == "accumulate":
            positive(self, name, value)
        elif name != "schedule":
            checks.number(self, name, value)
        elif not (value is None or callable(value)) or isinstance(value, type):
            raise TypeError(
                f"{type(self).__name__}: schedule must map a step number to a factor, as "
                f"rm.CosineSchedule(1000) does, but is {value!r}"
            )
