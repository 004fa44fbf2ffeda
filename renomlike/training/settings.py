"""Telling the settings and the freezing that a user changed before a resume from those saved."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..base.warnings import warn
from ..io import optimizer_state
from ..io.checkpoint import freeze_only, freezing
from ..layers.model import Model
from ..optimizers.rule_optimizer import RuleOptimizer

Settings = dict[str, float | None]
Freezing = dict[str, bool]


def _places(given: object) -> dict[str, tuple[dict[str, Any], str, Any]]:
    """For each setting the dict that holds it, its key there, and its value."""
    opt = optimizer_state.unwrap("Trainer: checkpoint", given)[0]
    if not isinstance(opt, RuleOptimizer):
        return {key.lstrip("_"): (vars(opt), key, value) for key, value in vars(opt).items()}
    names = optimizer_state._settings(opt)
    found = {name: (vars(opt), f"_{name}", getattr(opt, f"_{name}")) for name in names}
    for number, group in enumerate(opt._groups, 1):
        own = group.settings
        found |= {f"group {number}'s {key}": (own, key, value) for key, value in own.items()}
    return found


def of(optimizer: Any) -> Settings:
    places = {} if optimizer is None else _places(optimizer)
    return {name: p[2] for name, p in places.items() if isinstance(p[2], Real | None)}  # type: ignore[misc]


def _changed(asked: Mapping, began: Mapping, saved: Mapping) -> list[str]:
    """What is neither as it was saved nor as the run began. A handler may have changed the rest."""
    return [
        name
        for name, value in asked.items()
        if name in saved and value != saved[name] and value != began.get(name, saved[name])
    ]


def reconcile(optimizer: Any, asked: Settings, began: Settings, override: bool) -> Settings:
    """Use, or warn of, the settings that are asked for now but were not when the run began.

    Returns:
        What the run counts as having begun with from here on.
    """
    saved = of(optimizer)
    changed = _changed(asked, began, saved)
    if override:
        for name in changed:
            holder, key, _ = _places(optimizer)[name]
            holder[key] = asked[name]
        return asked
    if changed:
        listed = ", ".join(f"{name} = {saved[name]} and not {asked[name]}" for name in changed)
        warn(
            f"Trainer: the run goes on with its saved {listed}; to use the new values, pass "
            "override_settings=True to train()"
        )
    return saved | began


def reconcile_freezing(model: Model, asked: Freezing, began: Freezing, override: bool) -> Freezing:
    """Like `reconcile`, for what is frozen."""
    saved = freezing(model)
    changed = _changed(asked, began, saved)
    if changed and override:
        # A weight that the load has only just made follows its layer.
        freeze_only(model, {n for n in saved if asked.get(n, asked.get(n.partition("/")[0]))})
        return freezing(model)
    if changed:
        warn(
            f"Trainer: the run goes on with its saved freezing, in which {changed[0]} is "
            f"{'frozen' if saved[changed[0]] else 'not frozen'}; to use the model's own, pass "
            "override_settings=True to train()"
        )
    return saved | began
