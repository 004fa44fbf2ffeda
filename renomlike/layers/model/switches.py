"""The modes of `Model.train` and `Model.prevent_update`, and the blocks that set them."""

import threading
from contextlib import ContextDecorator, suppress
from typing import Generic, TypeVar

from ...core import Variable
from .params import Mode, Params, Switches, complain_of_result, is_result
from .tree import Branch, item_at, survey

M = TypeVar("M", bound=Branch)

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


def _check_attributes(params: Params) -> None:
    """Complain if an op's result has taken a Variable's place since the last ``train()``.

    A recurrent state does that too, but it has history, or had until ``grad()``.
    """
    assert params._survey is not None
    before, params._loose = params._loose, params._survey.loose
    for model, (name, *keys) in before if before is not params._loose else ():
        with suppress(LookupError, TypeError):  # The container may be gone.
            value = item_at(getattr(model(), str(name), None), keys)
            if is_result(value) and not (value._record.time or value._record.freed_at):
                complain_of_result(f"{name}" + "".join(f"[{key!r}]" for key in keys))


class Block(ContextDecorator, Generic[M]):
    """A mode that is on throughout a tree inside ``with``."""

    def __init__(self, model: M, mode: Mode) -> None:
        self._model, self._mode = model, mode
        self._members: list[Switches] = []

    def _recreate_cm(self) -> "Block[M]":
        return Block(self._model, self._mode)

    def __enter__(self) -> M:
        with _lock:
            members = switches_of(self._model, self._mode)
            if self._mode == "training":
                _check_attributes(self._model._params)
                being_trained.append(self._model)
            self._add(members)
            _open.append(self)
        return self._model

    def _add(self, members: list[Switches]) -> None:
        mode = self._mode
        for each in members:
            each.before[mode].append(getattr(each, mode))
            setattr(each, mode, True)
        self._members += members

    def __exit__(self, *error: object) -> None:
        mode = self._mode
        with _lock:
            _open.remove(self)
            being_trained[:] = [block._model for block in _open if block._mode == "training"]
            for each in self._members:
                setattr(each, mode, each.before[mode].pop())
            self._members = []


def take_in_new_members() -> None:
    """Extend the open blocks to what their models have gained since the blocks began."""
    with _lock:
        for block in _open:
            known = set(block._members)
            block._add([s for s in switches_of(block._model, block._mode) if s not in known])
