"""An optimizer's part of a checkpoint."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base import trees
from ..base.warnings import warn
from ..core import Node
from ..layers.parametrized import positive
from ..optimizers import checks, rules
from ..optimizers.base import Optimizer, know
from ..optimizers.rule_optimizer import RuleOptimizer
from ..optimizers.scaler import LossScaler
from ..optimizers.state import NodeMap
from .hdf5 import BadFile
from .packing import Later, Packer

Commit = Callable[[], None]
_OPTIONS = "clip_norm", "accumulate", "stochastic_rounding"
_SAVED_APART = "_states _sums _groups _schedule _steps _batches _known_rows _updating".split()


def _chain(given: Any) -> list[Any]:
    """Wrappers, each of which holds the next as ``optimizer``, and what is behind them."""
    wraps = hasattr(given, "optimizer") and not isinstance(given, RuleOptimizer)
    return [given, *_chain(given.optimizer)] if wraps else [given]


def _own_wrappers(given: object) -> list[Any]:
    """Those that are a user's, such as a Lookahead, and may have state of their own."""
    wrappers = [each for each in _chain(given)[:-1] if hasattr(each, "__dict__")]
    return [each for each in wrappers if not isinstance(each, LossScaler)]


def unwrap(action: str, given: object) -> tuple[Optimizer, LossScaler | None]:
    """The optimizer behind wrappers, and its scaler if any."""
    *wrappers, inner = _chain(given)
    scaler = next((each for each in wrappers[::-1] if isinstance(each, LossScaler)), None)
    if not isinstance(inner, Optimizer):
        raise TypeError(
            f"{action}: optimizer must be an rm.Optimizer, a LossScaler, a list of them or None, "
            f"not {given!r}"
        )
    return inner, scaler


def _kind(opt: Optimizer) -> str:
    """The name of the built-in class that it is or derives from; else of its own class."""
    built_in = (kind for kind in type(opt).__mro__ if kind in rules.BUILT_IN)
    return next(built_in, type(opt)).__name__


def _settings(opt: RuleOptimizer) -> tuple[str, ...]:
    return *opt._names(), *_OPTIONS


def _is_ours(opt: Optimizer, name: str) -> bool:
    """Whether an attribute is the library's, as opposed to one that a subclass added."""
    if isinstance(opt, RuleOptimizer) and (name in _SAVED_APART or name[1:] in _settings(opt)):
        return True
    return name in ("_plans", "optimizer") or name.startswith("__")


def _warn(what: str) -> None:
    warn(f"save_checkpoint: {what}, so a resumed run may differ")


def _attributes(opt: Optimizer, names: dict[int, str]) -> dict[str, Any]:
    found = {}
    for name, value in vars(opt).items():
        if _is_ours(opt, name) or (callable(value) and not isinstance(value, Optimizer)):
            continue
        if any(shared := [id(leaf) in names for leaf in trees.leaves(value)]):
            if not all(shared):  # Loading would put copies in the place of the model's weights.
                _warn(f"{type(opt).__name__}.{name} holds weights beside its state; it is left out")
            continue
        try:
            Packer(names).pack(value, name)
            found[name] = value
        except TypeError:
            _warn(f"{type(opt).__name__}.{name} holds more than numbers and arrays; it is left out")
    return found


def _states(states: NodeMap, names: dict[int, str]) -> dict[str, Any]:
    found = {}
    for node, state in states.items():
        if id(node) in names:
            arrays = Later(lambda state=state: state.read()[0])  # type: ignore[misc]
            found[names[id(node)]] = arrays, state.read_count(), state.reached
        else:
            _warn(f"the optimizer has updated a Variable {node.shape} that is not in the model")
    return found


def describe(given: object, names: dict[int, str]) -> dict[str, Any]:
    """All that an optimizer remembers, given the names of the model's nodes by ``id``."""
    opt, scaler = unwrap("save_checkpoint", given)
    saved: dict[str, Any] = {
        "kind": _kind(opt),
        "attributes": _attributes(opt, names),
        "loss_scale": None if scaler is None else scaler._read(),
    }
    if wrappers := _own_wrappers(given):
        saved["wrappers"] = [_attributes(each, names) for each in wrappers]
    if isinstance(opt, RuleOptimizer):
        saved |= {
            "settings": {name: getattr(opt, "_" + name) for name in _settings(opt)},
            "groups": [group.settings for group in opt._groups],
            "scheduled": opt._schedule is not None,
            "steps": opt._steps,
            "batches": opt._batches,
            "states": _states(opt._states, names),
            "sums": _states(opt._sums, names),
        }
    return saved


def _require_same(what: str, theirs: Any, ours: Any) -> None:
    if theirs != ours:
        raise BadFile(
            f"{what} is {theirs} in it but {ours} here; build the optimizer as it was when it was "
            "saved, or pass None to leave it out"
        )


def prepare(given: object, saved: dict[str, Any], nodes: dict[str, Node]) -> list[Commit]:
    """Check what `describe` gave against an optimizer, and return the work of restoring it."""
    opt, scaler = unwrap("load_checkpoint", given)
    _require_same("the optimizer", saved["kind"], _kind(opt))
    _require_same("the use of a LossScaler", saved["loss_scale"] is not None, scaler is not None)
    attributes = dict(saved["attributes"])
    commits = [_assigning(opt, attributes), lambda: know(nodes.values())]
    if "wrappers" in saved and (wrappers := _own_wrappers(given)):
        _require_same("the number of optimizers round it", len(saved["wrappers"]), len(wrappers))
        commits += map(_assigning, wrappers, map(dict, saved["wrappers"]))
    if scaler is not None:
        scale = np.array(saved["loss_scale"], np.float64).reshape(3)
        for name, value in zip(("initial_scale", "streak", "skipped"), scale, strict=True):
            checks.number(scaler, name, value)
        commits.append(lambda: scaler._write(scale))
    if isinstance(opt, RuleOptimizer):
        attributes |= _checked_settings(opt, saved)
        for group, settings in zip(opt._groups, saved["groups"], strict=True):
            commits.append(_replacing(group.settings, settings))
        commits.append(_restoring(opt._states, opt._slots, saved["states"], nodes))
        commits.append(_restoring(opt._sums, 1, saved["sums"], nodes))
    return commits


def _assigning(opt: Optimizer, attributes: dict[str, Any]) -> Commit:
    for name in attributes:
        if _is_ours(opt, name) or callable(getattr(opt, name, None)):
            raise BadFile(f"it would replace {type(opt).__name__}.{name}, which is not state")
    return lambda: vars(opt).update(attributes)


def _checked_settings(opt: RuleOptimizer, saved: dict[str, Any]) -> dict[str, Any]:
    _require_same("the use of a schedule", saved["scheduled"], opt._schedule is not None)
    _require_same("the number of groups", len(saved["groups"]), len(opt._groups))
    attributes = {"_" + name: saved["settings"][name] for name in _settings(opt)}
    attributes["_accumulate"] = positive(opt, "accumulate", attributes["_accumulate"])
    attributes["_stochastic_rounding"] = bool(attributes["_stochastic_rounding"])
    attributes |= {"_" + name: positive(opt, name, saved[name], 0) for name in ("steps", "batches")}
    twin = copy.copy(opt)
    vars(twin).update(attributes, _schedule=None)
    twin._rows()
    for settings in saved["groups"]:
        twin._row(settings, 1.0)
    return attributes


def _replacing(target: dict[str, Any], items: dict[str, Any]) -> Commit:
    def commit() -> None:
        target.clear()
        target.update(items)

    return commit


def _restoring(states: NodeMap, slots: int, saved: Any, nodes: dict[str, Node]) -> Commit:
    for name, (values, count, _) in saved.items():
        wanted = (slots, *nodes[name].shape)
        if type(values) is not np.ndarray or values.dtype.kind != "f" or values.shape != wanted:
            raise BadFile(f"the optimizer's state for {name} is not {wanted} floats")
        if type(count) is not int or not 0 <= count < 2**32:
            raise BadFile(f"the optimizer's count for {name} is {count!r}")

    def commit() -> None:
        for node in nodes.values():
            if states.get(node) is not None:
                states.get(node).clear()
        for name, (values, count, reached) in saved.items():
            state = states.state(nodes[name], slots)
            state.write(values, count)
            state.reached = reached is True

    return commit
