"""Models and layers: what holds state."""

import importlib
import pkgutil

from ..core import modes

with modes.using(built_in=True):  # Files are checked more closely against the library's own layers.
    for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(_module.name)
