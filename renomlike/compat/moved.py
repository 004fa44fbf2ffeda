"""Module paths of earlier releases, which programs import and pickles name."""

import importlib
import sys
from types import ModuleType
from typing import Any

from .. import core
from ..ops.pointwise import Pointwise

_MOVED = {
    ("core", "core"): "resident:storage table:dispatch hooks:renom_ops",
    ("core", "cuda"): "arrays",
    ("core", "ops"): "pointwise",
    ("cuda", "base"): "layout",
    ("ops", "base"): "window",
    ("ops", "ops.math"): "arithmetic elementwise extremes reduce rounding statistics trigonometry",
    ("ops", "ops.array"): "gather index rearrange shape",
    ("ops", "ops.linalg"): "matmul products",
    ("ops", "ops.nn"): """
        activation attention batch_norm cells conv gelu lookup loss lrn norm random recurrent
        softmax softmax_loss upsample
    """,
    ("ops", "ops.nn.pooling"): "pool pool_ops roi unpool",
    ("layers", "layers.model"): "loading params saving summary tree",
    ("training", "transforms"): "capture recompute",
    ("training", "io"): "checkpoint",
    ("training", "data"): "augment distributor prefetch sources",
    ("storage", "data"): "fashion idx",
    ("exchange", "io"): "dlpack onnx pytorch safetensors",
    ("exchange", "models"): "resnet",
}
"""For an old and a new package, the modules that went from one to the other; ``old:new`` too."""

_RENAMED = {"Loose": "PlainArray", "Stray": "DetachedArray"}


def _add(path: str, home: str | None = None) -> None:
    def find(name: str) -> Any:
        return getattr(importlib.import_module(f"renomlike.{home}"), _RENAMED.get(name, name))

    parent, _, child = f"renomlike.{path}".rpartition(".")
    if parent not in sys.modules:
        _add(parent.partition(".")[2])
    sys.modules[f"{parent}.{child}"] = module = ModuleType(f"{parent}.{child}")
    vars(module).update([("__getattr__", find) if home else ("__path__", [])])
    setattr(sys.modules[parent], child, module)


def install() -> None:
    """Make each old path give the objects of its new module."""
    for (old, new), modules in _MOVED.items():
        for module in modules.split():
            _add(f"{old}.{module.partition(':')[0]}", f"{new}.{module.rpartition(':')[2]}")
    vars(core)["Pointwise"] = Pointwise
