"""Runs ReNom programs unchanged: ``python -m renomlike.compat script.py``, or `install`."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections import defaultdict
from types import ModuleType
from typing import Any

from .. import config
from ..core import dispatch
from .in_place import rebind
from .paths import HOMES, INSTEAD, MODULES

__all__ = ["install"]

_RENOM_VERSION = "2.7.5"
# What these modules lack is looked for in their counterparts, so programs can adopt new features.
_COUNTERPARTS = {
    "renom": "renomlike",
    **dict.fromkeys(("renom.cuda", "renom.cuda.cuda"), "renomlike.cuda"),
}
# ReNom's modules import these for themselves, and so programs take them from any module.
_EVERYWHERE = {
    name
    for path in ("renom", "renom.core", "renom.debug_graph", "renom.utility.initializer")
    for name in MODULES[path].split()
}


def _advice(path: str) -> str:
    return INSTEAD[max((key for key in INSTEAD if f"{path}.".startswith(f"{key}.")), key=len)]


class _Missing(importlib.abc.MetaPathFinder):
    """Explains a failed import from ``renom``. Python asks it about missing names too."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name.startswith("renom.") and isinstance(sys.modules.get("renom"), _Module):
            raise ModuleNotFoundError(f"renomlike.compat does not provide {name}; {_advice(name)}")


class _Module(ModuleType):
    """One of ReNom's modules. Names are looked up on use, so ``precision`` follows the setting."""

    def __init__(self, path: str, names: list[str]) -> None:
        super().__init__(path, f"ReNom's {path}, provided by renomlike.")
        self.__spec__ = importlib.machinery.ModuleSpec(path, None, is_package=True)
        self.__path__, self.__all__ = [], names

    def __getattr__(self, name: str) -> Any:
        homes: tuple[str, ...] = HOMES
        if name not in self.__all__ and name not in _EVERYWHERE:
            counterpart = _COUNTERPARTS.get(self.__name__)
            homes = (counterpart,) if counterpart and not name.startswith("_") else ()
        for home in map(importlib.import_module, homes):
            # A submodule of ours may share its name with a function, as `cuda.softmax` does.
            if hasattr(home, name) and not isinstance(getattr(home, name), ModuleType):
                return getattr(home, name)
        advice = _advice(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}; {advice}")

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__all__})


def _build() -> dict[str, ModuleType]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for path, own in MODULES.items():
        parts = path.split(".")
        for depth in range(len(parts), 0, -1):
            names[".".join(parts[:depth])].update(dict.fromkeys(own.split()))
    modules: dict[str, ModuleType] = {path: _Module(path, list(names[path])) for path in names}
    modules["renom.config"] = config
    for path, module in modules.items():
        parent, _, child = path.rpartition(".")
        # As in ReNom, a function hides the module of its name: `renom.layers.activation.relu`.
        if parent and child not in names[parent]:
            setattr(modules[parent], child, module)
    root = vars(modules["renom"])
    root["__all__"] += [path[6:] for path in modules if path.count(".") == 1]
    root["__version__"] = _RENOM_VERSION
    return modules


def install() -> None:
    """Make ``import renom``, and ReNom's submodule paths, give this library's objects.

    Call it before the first such import. Calling it again does nothing. ``renom.__version__`` is
    that of the ReNom release whose interface is provided. From then on ``plain += node`` binds the
    name to a new Node and leaves the array alone, as in ReNom.

    Example:
        >>> from renomlike import compat
        >>> compat.install()
        >>> from renom.layers.function.dense import Dense
        >>> Dense is rm.Dense
        True
    """
    present = sys.modules.get("renom")
    if present is None:
        sys.modules.update(_build())
        sys.meta_path.append(_Missing())
        dispatch.in_place = rebind
    elif not isinstance(present, _Module):
        raise ImportError(
            f"compat.install: another renom is already imported ({present!r}); call install() "
            "before `import renom`, or run the program with python -m renomlike.compat"
        )
