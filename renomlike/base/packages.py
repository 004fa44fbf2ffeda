"""The optional packages that some functions need."""

import importlib
from typing import Any


def require(name: str, module: str, extra: str = "exchange") -> Any:
    """Import a module on behalf of the function ``name``, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{name} needs {module}, which did not load; pip install "renomlike[{extra}]"'
        ) from error
