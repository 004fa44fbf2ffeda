"""The maths. Importing a module here fills NumPy's dispatch table with its ops."""

import importlib
import pkgutil

from ..core import modes

with modes.using(built_in=True):  # Users' ops get guards that these do without.
    for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(_module.name)
