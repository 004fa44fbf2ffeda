"""Describing a Model: its layers, their shapes and their parameter counts."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ...base import trees
from ...base.layout import Shape
from ...base.tables import Table
from ...core import Node, modes
from ...core.interception import Interceptor, Run, intercepting
from . import tree


@contextmanager
def stand_in(model: Any) -> Iterator[Any]:
    """A copy to run in the model's place, so that neither it nor NumPy's random state changes."""
    state = np.random.get_state()
    try:
        yield copy.deepcopy(model)
    finally:
        np.random.set_state(state)


def _is_model(layer: object) -> bool:
    return isinstance(layer, tree.Branch)


def _chain(model: Any) -> list[Any] | None:
    """A Sequential's layers, which need not be Models."""
    layers = vars(model).get("_layers")
    is_chain = isinstance(layers, list) and all(f"l{i}" in vars(model) for i in range(len(layers)))
    return layers if is_chain else None


def _kind(layer: object) -> str:
    return getattr(layer, "__name__", type(layer).__name__)


def _tree(name: str, layer: Any, depth: int, seen: set[int]) -> Iterator[tuple[int, str, Any]]:
    """Each layer with its depth and name. A shared Model is listed where it is first met."""
    if not _is_model(layer):
        yield depth, name, layer
    elif id(layer) not in seen:
        seen.add(id(layer))
        yield depth, name, layer
        chained = {f"l{i}": child for i, child in enumerate(_chain(layer) or ())}
        for key, child in (chained | dict(tree.children(layer))).items():
            yield from _tree(key, child, depth + 1, seen)


class _Watched:
    """Stands in for a layer that is not a Model, whose calls no interceptor sees."""

    def __init__(self, layer: Callable[..., Any], outputs: "_Outputs") -> None:
        self.__name__, self.layer, self.outputs = _kind(layer), layer, outputs

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.outputs.model(self, args, lambda: self.layer(*args, **kwargs))


class _Outputs(Interceptor):
    def __init__(self) -> None:
        self.shapes: dict[int, list[Shape]] = {}

    def model(self, model: Any, args: tuple, run: Run) -> Any:
        result = run()
        self.shapes.setdefault(id(model), [node.shape for node in trees.leaves([result], Node)])
        return result

    def watch(self, root: Any, inputs: tuple, options: dict[str, object]) -> None:
        for chain in filter(None, map(_chain, root.iter_models())):
            chain[:] = [layer if _is_model(layer) else _Watched(layer, self) for layer in chain]
        root.truncate()  # An earlier call's state may be of another batch size.
        for model in root.iter_models():
            if model._STATISTICS:  # Batch norm cannot train on one sample.
                model.inference = True
        with modes.no_grad(), intercepting(self):
            root(*inputs, **options)


class Row(NamedTuple):
    """One layer in a `Summary`."""

    depth: int
    name: str
    kind: str
    outputs: list[Shape]
    params: dict[str, Shape]
    size: int


def _listed(params: dict[str, Shape]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in params.items())


class Summary(Table):
    """What `Model.summary` returns.

    Attributes:
        rows: For each layer its ``depth``, ``name``, ``kind``, the shapes of its ``outputs`` and
            ``params``, and its ``size``: its parameter count, with the layers inside it.
        parameters: The total count. Shared parameters count once.
        trainable: How many of those an update would change.
    """

    _left = 4

    def __init__(self, model: Any, inputs: tuple = (), options: Any = None) -> None:
        outputs = _Outputs()
        if inputs or options:
            with stand_in(model) as model:
                outputs.watch(model, inputs, options or {})
        self.rows: list[Row] = []
        self._unbuilt = False
        for depth, name, layer in _tree("root", model, 0, set()):
            own, inside = (
                (layer._own_parameters(), layer.parameters()) if _is_model(layer) else ({}, {})
            )
            params = {key: node.shape for key, node in own.items()}
            size = sum(node.size for node in inside.values())
            shapes = outputs.shapes.get(id(layer), [])
            self.rows.append(Row(depth, name, _kind(layer), shapes, params, size))
            self._unbuilt |= hasattr(layer, "weight_initiallize") and not inside and not shapes
        nodes = model.parameters().values()
        self.parameters = self.rows[0].size
        self.trainable = sum(n.size for n in nodes if n._auto_update and not n.prevent_update)

    def _cells(self) -> tuple[list[list[str]], str]:
        cells = [["Layer", "Type", "Output", "Parameters", "Count"]]
        for row in self.rows:
            name, outputs = "  " * row.depth + row.name, ", ".join(map(str, row.outputs))
            count = f"{row.size:,}" if row.size else ""
            cells.append([name, row.kind, outputs, _listed(row.params), count])
        if not any(row.outputs for row in self.rows):
            cells = [[cell if j != 2 else "" for j, cell in enumerate(line)] for line in cells]
        remark = f"{self.parameters:,} parameters, {self.trainable:,} trainable."
        if self._unbuilt:
            remark += " Some layers have no weights yet: summary(x) sizes them."
        return cells, remark


def describe(model: Any) -> str:
    """The model as an indented tree."""
    lines = []
    for depth, name, layer in _tree("", model, 0, set()):
        shapes = {key: n.shape for key, n in layer.params.items()} if _is_model(layer) else {}
        label = f"{'  ' * depth}{name}: " if depth else ""
        lines.append(label + _kind(layer) + (f" [{_listed(shapes)}]" if shapes else ""))
    return "\n".join(lines)
