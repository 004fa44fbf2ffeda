"""The modes of `Model.train` and `Model.prevent_update`, and the blocks that set them."""

import threading
from collections.abc import Callable
from contextlib import ContextDecorator, suppress
from typing import Generic, TypeVar

from ...core import Node, Variable, complain
from ...core.prevention import Prevention
from .params import Mode, Params, Switches, complain_of_lost_weight
from .tree import Branch, item_at, survey

M = TypeVar("M", bound=Branch)
F = TypeVar("F", bound=Callable[..., object])

_lock = threading.RLock()
_open: list["Block"] = []
being_trained: list[Branch] = []
"""The model of each open ``train()`` block."""


def _own_switches(variable: Variable) -> Switches:
    variable._switches = variable._switches or Switches()
    return variable._switches


def switches_of(model: Branch, mode: Mode) -> list[Switches]:
    """Where a mode is set for a tree. A Variable outside ``params`` records in any mode."""
    held = survey(model)
    found = [each._params._switches for each in (model, *held.descendants)]
    return found if mode == "training" else [*found, *map(_own_switches, held.variables)]


def switch_on(members: list[Switches], mode: Mode) -> list[Switches]:
    with _lock:
        for each in members:
            each.before[mode].append(getattr(each, mode))
            setattr(each, mode, True)
    return members


def switch_back(members: list[Switches], mode: Mode) -> None:
    with _lock:
        for each in members:
            setattr(each, mode, each.before[mode].pop())
        members.clear()


def is_unrecorded_result(value: object) -> bool:
    """Whether an op gave it. A recurrent state differs: it has history, or had until ``grad()``."""
    if type(value) is Node or isinstance(value, Variable) or not isinstance(value, Node):
        return False
    return not (value._record.time or value._record.freed_at)


def _check_attributes(params: Params) -> None:
    """Complain if an op's result has taken a Variable's place since the last ``train()``."""
    assert params._survey is not None
    before, params._loose = params._loose, params._survey.loose
    for model, (name, *keys) in before if before is not params._loose else ():
        with suppress(LookupError, TypeError):  # The container may be gone.
            if is_unrecorded_result(item_at(getattr(model(), str(name), None), keys)):
                complain_of_lost_weight(f"{name}" + "".join(f"[{key!r}]" for key in keys))


class Block(ContextDecorator, Generic[M]):
    """A mode that is on throughout a tree inside ``with``."""

    def __init__(self, model: M, mode: Mode) -> None:
        self._model, self._mode = model, mode
        self._members: list[Switches] = []
        self._used = self._tested = False

    def __bool__(self) -> bool:
        self._tested = True
        return True

    def __del__(self) -> None:
        if self._used:
            return
        if self._tested:
            complain(
                "`with a.train() and b.train():` enters only the last block, and so does "
                "prevent_update(); write `with a.train(), b.train():`"
            )
        elif self._mode == "prevented":  # A bare train() shows in `update`.
            complain(
                "prevent_update() does nothing outside a `with`, so the weights still move; write "
                "`with model.prevent_update():`, or model.freeze()"
            )

    def __call__(self, function: F) -> F:
        self._used = True
        return super().__call__(function)

    def _recreate_cm(self) -> "Block[M]":
        return Block(self._model, self._mode)

    def __enter__(self) -> M:
        self._used = True
        with _lock:
            members = switches_of(self._model, self._mode)
            if self._mode == "training":
                _check_attributes(self._model._params)
                being_trained.append(self._model)
            self._members += switch_on(members, self._mode)
            _open.append(self)
            if self._mode == "prevented":
                self._prevention = Prevention(members)
        return self._model

    def __exit__(self, *error: object) -> None:
        with _lock:
            _open.remove(self)
            if self._mode == "prevented":
                self._prevention.close()
            being_trained[:] = [block._model for block in _open if block._mode == "training"]
            switch_back(self._members, self._mode)


def take_in_new_members() -> None:
    """Extend the open blocks to what their models have gained since the blocks began."""
    with _lock:
        for block in _open:
            known = set(block._members)
            new = [each for each in switches_of(block._model, block._mode) if each not in known]
            block._members += switch_on(new, block._mode)
