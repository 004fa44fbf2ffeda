"""ReNom's functions whose arguments differ from those of ours with the same name."""

import os
from typing import Any

from ..io import onnx as _onnx


def export_onnx(name: str, model: Any, x: Any, path: str | os.PathLike[str]) -> None:
    """`renomlike.export_onnx`, with the graph's name first."""
    _onnx.export_onnx(model, x, path, name=name)
