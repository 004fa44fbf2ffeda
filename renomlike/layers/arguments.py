"""What becomes of an assignment to a constructor's argument, as in ``conv.stride = 2``."""

import inspect
from typing import Any

from ..base.warnings import warn
from ..core import modes


class FixedArguments:
    """Warns that such an assignment changes nothing. Users' subclasses may have any attribute."""

    _built_in = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls._built_in = modes.current.built_in

    def _is_argument(self, name: str) -> bool:
        if name[0] == "_" or not self._built_in or hasattr(type(self), name):
            return False
        return f"_{name}" in vars(self) or name in inspect.signature(type(self)).parameters

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_argument(name):
            kind = type(self).__name__
            warn(f"{kind}: assigning {name} changes nothing; give it to {kind}(...) instead")
        super().__setattr__(name, value)


class Settings(FixedArguments):
    """A callable that keeps each argument as ``_name`` and reads it anew on every call.

    So ``name`` can be read and assigned.
    """

    def _stored_as(self, name: str) -> str:
        stored = "_kernel" if name == "filter" else f"_{name}"
        return stored if self._is_argument(name) and stored in vars(self) else name

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, self._stored_as(name))

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(self._stored_as(name), value)

    def __repr__(self) -> str:
        shown = (f"{name.lstrip('_')}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"
