"""What the built-in optimizers share: settings, groups, clipping and accumulation."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..base.scopes import Scope
from ..base.types import Array
from ..base.warnings import warn
from ..core import Grads, Node, Variable, complain, modes, no_grad
from ..cuda import runtime
from ..layers.parametrized import positive
from ..ops.array.like import LikeArray
from . import checks, device, host, real_parts
from .base import engine, guard
from .groups import Group, group_numbers
from .settings import WithSettings
from .state import NodeMap, State

if TYPE_CHECKING:
    from .scaler import LossScaler

_COUNTS = operator.attrgetter("_steps", "_batches")
_HOOKS = "__call__", "_get_cpu", "_get_gpu"


class RuleOptimizer(WithSettings):
    """An optimizer that is a number of state arrays and a rule from `formulas`."""

    _rule: ClassVar[Any]  # A `formulas.Rule`.
    _slots: ClassVar[int]
    _decoupled = False

    _lr: Any
    _weight_decay: Any = 0.0
    _schedule: Callable[[int], float] | None = None
    _clip_norm: Any = None
    _clip_value: Any = None
    _accumulate = 1
    _stochastic_rounding = False
    _groups: tuple[Group, ...] = ()
    _steps = 0
    _batches = 0  # How many are in `_sums`.
    _updating = False
    _known_rows: Any = None, None

    def __init__(
        self,
        *,
        weight_decay: float = 0.0,
        schedule: Callable[[int], float] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int = 1,
        stochastic_rounding: bool = False,
        **unknown: object,
    ) -> None:
        for name in unknown:
            raise TypeError(self._lacks(name))
        self._check_setting("schedule", schedule)
        self._weight_decay, self._schedule = weight_decay, schedule
        self._clip_norm, self._clip_value = clip_norm, clip_value
        self._accumulate = positive(self, "accumulate", accumulate)
        self._stochastic_rounding = bool(stochastic_rounding)
        self._rows()

    @functools.cached_property
    def _states(self) -> NodeMap:
        return NodeMap()

    @functools.cached_property
    def _sums(self) -> NodeMap:
        """The gradients accumulated so far. A state's ``reached`` says whether there are any."""
        return NodeMap()

    # ---- Settings ----

    def _coefficients(self, *settings: float) -> tuple[float, ...]:
        """The numbers that the rule needs, from `_SETTINGS`, worked out in double precision."""
        return settings

    @staticmethod
    def _at_step(t: Any, *coefficients: Any) -> tuple[Any, ...]:
        """The coefficients for a Variable's update number ``t``, from 1. It is traced too."""
        return coefficients

    def _row(self, overrides: dict[str, Any], factor: float) -> tuple[float, ...]:
        """A group's limit for values, its two kinds of decay, and its coefficients."""
        names = self._names()
        for name in overrides.keys() - names:
            raise TypeError(
                f"{type(self).__name__}: a group cannot set {name!r}, only {', '.join(names)}"
            )
        decay, limit, lr, *rest = (
            checks.number(self, name, overrides.get(name, getattr(self, "_" + name)))
            for name in names
        )
        decays = (0.0, factor * lr * decay) if self._decoupled else (decay, 0.0)
        return limit, *decays, *self._coefficients(factor * lr, *rest)

    def _factor(self) -> float:
        if self._schedule is None:
            return 1.0
        return checks.number(self, "the schedule's factor", self._schedule(self._steps))

    def _settings(self) -> list[Any]:
        values = [self._clip_norm, *[getattr(self, "_" + name) for name in self._names()]]
        for group in self._groups:
            values += [*group.settings, None, *group.settings.values()]
        return values

    def _rows(self, due: bool = False) -> list[tuple[float, ...]]:
        """The numbers for the next update: a row for the defaults, then one for each group."""
        due, factor = due or self._is_due(), self._factor()
        inputs = [due, factor, *self._settings()]
        if inputs != self._known_rows[0]:
            head = float(due), checks.number(self, "clip_norm", self._clip_norm)
            overrides = [{}, *[group.settings for group in self._groups]]
            rows = [head + self._row(settings, factor) for settings in overrides]
            mutable = any(isinstance(value, np.ndarray) for value in inputs)
            self._known_rows = None if mutable else inputs, rows
        return self._known_rows[1]

    @property
    def lr(self) -> float:
        """The learning rate of the next update, with the schedule applied; groups aside."""
        if self._schedule is not None:
            self._note_reading()
        return float(self._lr) * self._factor()

    @lr.setter
    def lr(self, value: float) -> None:
        if self._schedule is not None:
            raise ValueError(
                f"{type(self).__name__}: lr follows the schedule; set _lr, the rate that it scales"
            )
        self._lr = value

    @property
    def steps(self) -> int:
        """The number of updates so far, which is the schedule's position."""
        self._note_reading()
        return self._steps

    def _note_reading(self) -> None:
        """Capture compares what a step reads before it runs, but its own update moves the count."""
        watch = runtime.local.watch
        in_step = watch is not None and modes.current.interceptors
        if in_step and (id(self), RuleOptimizer._structure) in watch.guards:
            guard(self, _COUNTS)

    def add_group(self, params: Any, **settings: Any) -> dict[str, Any]:
        """Give some parameters settings of their own. The last group that holds one decides.

        Args:
            params: A Model (built or not), a Variable, a function that says whether a Variable
                belongs, or a list of these.
            **settings: Numeric arguments of the constructor, such as ``lr`` or ``weight_decay``.

        Returns:
            The settings, as a dict whose items may be changed between steps.

        Example:
            >>> body, head = rm.Dense(8), rm.Dense(2)
            >>> rm.Adam(lr=1e-4).add_group(head, lr=1e-2)
            {'lr': 0.01}
        """
        self._row(settings, 1.0)
        self._groups = (*self._groups, Group(params, settings))
        vars(self).pop("_plans", None)
        return settings

    def _group_of(self, node: Node) -> int:
        return group_numbers(self._groups, [node])[0] if self._groups else 0

    def _structure(self) -> tuple[Any, ...]:
        """What decides the kernels of an update, as opposed to their numbers."""
        clips = self._clip_norm not in (None, math.inf)
        sums = self._sums.items() if self._batches else ()
        reached = [id(node) for node, state in sums if state.reached]
        return clips, self._accumulate, self._stochastic_rounding, len(self._groups), *reached

    def reset(self) -> None:
        """Forget all state and accumulated gradients, and start the schedule again."""
        runtime.refuse_in_capture("resets an optimizer")
        super().reset()
        for _, state in (*self._states.items(), *self._sums.items()):
            state.clear()
        self._steps = self._batches = 0
        self._sums.kept = ()

    # ---- Updating ----

    def flush(self) -> None:
        """Update now with the mean of the gradients that ``accumulate`` holds back, if any.

        Example:
            >>> w, opt = rm.Variable([1.0]), rm.Sgd(lr=0.25, momentum=0, accumulate=4)
            >>> rm.sum(w * w).grad().update(opt)
            >>> opt.flush()
            >>> w
            Variable([0.5], dtype=float32)
        """
        self._flush(None)

    def _flush(self, scaler: "LossScaler | None") -> None:
        runtime.refuse_in_capture("flushes an optimizer")
        if not self._batches:
            return
        # One last batch that stands in for all the missing ones, each the mean of the others.
        factor = self._accumulate * (self._accumulate / self._batches - 1)
        held = self._held()
        nodes = [real_parts.original(node) for node, _ in held]
        sums = [state.first(node) * factor for node, state in held]
        self._batches = self._accumulate - 1
        with no_grad():
            self._update(nodes, list(map(real_parts.join, sums, nodes)), scaler)

    def _get_cpu(self, dy: Array, node: Node) -> Any:
        step = host.step(self, node, self._single_gradient(dy, node))
        # ReNom's programs that pass a Node call ``as_ndarray`` on the step.
        return step.view(LikeArray) if isinstance(dy, Node) else step

    def _get_gpu(self, dy: Array, node: Node) -> Any:
        return Node._adopt(device.step(self, node, self._single_gradient(dy, node)))

    def _single_gradient(self, dy: Array, node: Node) -> Array:
        name = type(self).__name__
        if not isinstance(node, Node):
            raise TypeError(f"{name}: node must be a Variable, not {type(node).__name__}")
        if node.dtype.kind == "c":
            raise TypeError(
                f"{name}: opt(grad, node) is for real Variables; call grads.update(opt)"
            )
        if not self._updating and (self._schedule or self._clip_norm or self._accumulate > 1):
            raise ValueError(
                f"{name}: schedule, clip_norm and accumulate act on a whole update, which "
                "opt(grad, node) does not see; call grads.update(opt)"
            )
        return Grads()._fit(node, dy)

    def _overrides_hooks(self) -> bool:
        kind = type(self)
        return any([getattr(kind, name) is not getattr(RuleOptimizer, name) for name in _HOOKS])

    def _is_due(self) -> bool:
        return self._batches + 1 >= self._accumulate

    def _advance(self) -> None:
        """Count a call of `_update`."""
        if not self._is_due():
            self._batches += 1
            return
        self._steps, self._batches = self._steps + 1, 0
        if "_sums" in vars(self):
            self._sums.kept = ()
            for _, state in self._sums.items():
                state.reached = False

    def _rewinder(self) -> Callable[[], None]:
        """A function that puts the counts back to what they are now."""
        counts = self._steps, self._batches
        reached = [state for _, state in self._sums.items() if state.reached]

        def rewind() -> None:
            self._steps, self._batches = counts
            for _, state in self._sums.items():
                state.reached = state in reached

        return rewind

    def _update_real(
        self, nodes: Sequence[Node], gradients: Sequence[Array], scaler: "LossScaler | None"
    ) -> None:
        guard(self, RuleOptimizer._structure)
        if runtime.capturing():
            runtime.local.watch.on_failure.append(self._rewinder())
        summed = self._accumulate > 1 or self._batches > 0
        if not nodes:
            return
        if self._states.is_restored:
            self._check_restored()
        try:
            if summed:
                nodes = self._add_batch(nodes, gradients)
                if not self._is_due() and runtime.local.watch is None:
                    self._advance()
                    return
                gradients = [self._sums.get(node).first(node) for node in nodes]
            if self._groups:
                group_numbers(self._groups, nodes)  # All at once, which takes one search.
            plain = all(issubclass(kind, Variable) for kind in set(map(type, nodes)))
            if plain and not self._overrides_hooks():
                engine().update(self, nodes, gradients, summed, scaler)
            else:
                self._update_by_hooks(nodes, gradients, summed, scaler)
        except MemoryError as error:
            if runtime.active:
                raise runtime.out_of_memory("update", error) from None
            raise

    def _check_restored(self) -> None:
        self._states.is_restored = False
        if not any(self._states.items()):  # Nothing else held the weights that came with it.
            warn(
                f"{type(self).__name__}: its pickled state is for other copies of these weights, "
                "so it starts afresh; pickle (model, optimizer) together, or use save_checkpoint"
            )

    def _held(self) -> list[tuple[Node, State]]:
        """The sums that wait for an update. That of a weight which is frozen by now is dropped."""
        for node, state in self._sums.items():
            if state.reached and real_parts.original(node)._constant:
                runtime.lasting(state.clear)
        return [(node, state) for node, state in self._sums.items() if state.reached]

    def _add_batch(self, nodes: Sequence[Node], gradients: Sequence[Array]) -> list[Node]:
        """Add to the sums, and return every node that has one."""
        self._rows()
        originals = vars(self._sums).pop("originals", None)
        if originals and not any(map(originals.get, nodes)):
            for node, _ in originals.items():  # This copy serves the copied model.
                runtime.lasting(self._sums.get(node).clear)
        engine().accumulate(self, nodes, gradients, 1 / self._accumulate)
        states, here = [self._sums.get(node) for node in nodes], set(map(id, nodes))
        earlier = [node for node, _ in self._held() if id(node) not in here]
        summed = [*nodes, *earlier]
        prevented = any(real_parts.original(node).prevent_update for node in earlier)

        def mark() -> None:
            if prevented and self._is_due():
                complain(
                    f"{type(self).__name__}: accumulate applies earlier gradients to a weight that "
                    "is under prevent_update(); give each model its own optimizer"
                )
            self._sums.kept = summed  # Or the clipped norm would depend on who else holds one.
            for state in states:
                state.reached = True

        runtime.each_step(mark)
        return summed

    def _update_by_hooks(
        self,
        nodes: Sequence[Node],
        gradients: Sequence[Array],
        summed: bool,
        scaler: "LossScaler | None",
    ) -> None:
        threshold = checks.number(self, "clip_norm", self._clip_norm)
        if threshold < math.inf:
            norm = engine().norm(self, nodes, gradients, 2.0)
            gradients = engine().clip(gradients, norm, threshold)
        with Scope(self, _updating=True):
            super()._update_real(nodes, gradients, scaler)
        if summed:
            for node in nodes:
                self._sums.get(node).clear()
        self._advance()
