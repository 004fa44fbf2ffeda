"""The optional packages that some functions need, and which package a thing comes from."""

import importlib
import os
import sys
from typing import Any

FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
"""Where this library's code lies."""


def require(name: str, module: str, extra: str = "exchange") -> Any:
    """Import a module on behalf of the function ``name``, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{name} needs {module}, which did not load; pip install "renomlike[{extra}]"'
        ) from error


def folders(*packages: str) -> tuple[str, ...]:
    """Where those of these packages lie that the program has imported."""
    paths = [getattr(sys.modules.get(package), "__path__", ()) for package in packages]
    return tuple(folder + os.sep for path in paths for folder in path)


def is_instance(value: object, module: str, name: str) -> bool:
    """``isinstance`` for another library's class. Unless that is imported, nothing is one."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
