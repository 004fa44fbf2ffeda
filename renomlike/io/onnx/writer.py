"""Merging runs at several batch sizes into one ONNX model that takes any.

The runs must consist of the same operators. Only their constants may differ: whole numbers that
are linear in the batch size, such as shapes, and arrays that repeat one slice for each sample.
"""

import hashlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from .graph import Graph, Step, Value

_OPSET, _IR_VERSION = 18, 8
_LARGEST = 2**31 - 2**24  # Protocol buffers end at 2 GiB; the rest is room for the operators.


def _equal(arrays: Sequence[np.ndarray]) -> bool:
    first = arrays[0]
    return all(each is first or np.array_equal(each, first, equal_nan=True) for each in arrays[1:])


def _wiring(step: Step) -> Any:
    inputs = [x.name if isinstance(x, Value) else x is None for x in step.inputs]
    return step.operator, inputs, step.outputs, step.attributes


def _varies(origin: str) -> ValueError:
    return ValueError(
        f"export_onnx: {origin} changes with the batch in a way that the file cannot follow. If it "
        "uses values taken from the input, as by np.asarray(x), keep those as Nodes; if it needs "
        "one batch size, pass free_batch=False"
    )


def require_same(graph: Graph, other: Graph) -> None:
    """Two runs on inputs of one shape must have the same operators and constants."""
    for a, b in zip(graph.steps, other.steps, strict=False):  # Each ends with its named outputs.
        constants = (pair for pair in zip(a.inputs, b.inputs, strict=True) if _is_constant(pair[0]))
        if _wiring(a) != _wiring(b) or not all(map(_equal, constants)):
            raise ValueError(
                f"export_onnx: {a.origin} changes with the input's values in a way that the file "
                "cannot follow. If it uses values taken from the input, as by np.asarray(x) or "
                "x.copy(), keep those as Nodes; if it uses random numbers, make them an input"
            )


def _is_constant(operand: Any) -> bool:
    return not (operand is None or isinstance(operand, Value))


class Writer:
    """Builds the model from one graph, or from one for each of the batch sizes."""

    def __init__(self, onnx: ModuleType, graphs: list[Graph], sizes: Sequence[int]) -> None:
        self._onnx, self._graphs, self._sizes = onnx, graphs, sizes
        self._nodes: list[Any] = []
        self._constants: dict[Any, Any] = {}
        self._bytes = 0
        self._batch = ""

    def model(self, name: str) -> Any:
        helper, graphs = self._onnx.helper, self._graphs
        for steps in zip(*(graph.steps for graph in graphs), strict=False):
            first = steps[0]
            if any(_wiring(step) != _wiring(first) for step in steps):
                raise _varies(first.origin)
            columns = zip(*(step.inputs for step in steps), strict=True)
            inputs = [self._operand(versions, first.origin) for versions in columns]
            self._nodes.append(
                helper.make_node(first.operator, inputs, first.outputs, **first.attributes)
            )
        if len({len(graph.steps) for graph in graphs}) > 1:
            raise _varies("the model's result")
        graph = helper.make_graph(
            self._nodes,
            name,
            list(map(self._declare, *(graph.inputs for graph in graphs))),
            list(map(self._declare, *(graph.outputs for graph in graphs))),
            list(self._constants.values()),
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="renomlike"
        )

    def _declare(self, *versions: Value) -> Any:
        shape = [
            lengths[0] if len(set(lengths)) == 1 else "batch" if lengths == self._sizes else None
            for lengths in zip(*(value.shape for value in versions), strict=True)
        ]
        return self._onnx.helper.make_tensor_value_info(versions[0].name, versions[0].kind, shape)

    def _operand(self, versions: Sequence[Any], origin: str) -> str:
        first = versions[0]
        if first is None or isinstance(first, Value):
            return "" if first is None else first.name
        if _equal(versions):
            return self._constant(first)
        shapes = [each.shape for each in versions]
        if len(set(shapes)) == 1 and first.dtype == np.int64:
            return self._linear(versions, origin)
        if len(set(shapes)) == 1 or len(set(map(len, shapes))) > 1 or first.size == 0:
            raise _varies(origin)
        sample = first[
            tuple(slice(1 if len(set(n)) > 1 else None) for n in zip(*shapes, strict=True))
        ]
        if not all(_equal([each, np.broadcast_to(sample, each.shape)]) for each in versions):
            raise _varies(origin)
        shape = self._linear([np.array(each, np.int64) for each in shapes], origin)
        return self._add("Expand", self._constant(sample), shape)

    def _linear(self, versions: Sequence[np.ndarray], origin: str) -> str:
        """Whole numbers as ``slope * batch + offset``."""
        sizes = self._sizes
        slope = (versions[1] - versions[0]) // (sizes[1] - sizes[0])
        offset = versions[0] - slope * sizes[0]
        if not all(_equal([v, slope * n + offset]) for v, n in zip(versions, sizes, strict=True)):
            raise _varies(origin)
        if not self._batch:
            shape = self._add("Shape", self._graphs[0].inputs[0].name)
            self._batch = self._add("Gather", shape, self._constant(np.zeros((), np.int64)))
        scaled = self._add("Mul", self._batch, self._constant(slope))
        return self._add("Add", scaled, self._constant(offset))

    def _add(self, operator: str, *inputs: str) -> str:
        name = f"batch_{operator}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, [name]))
        return name

    def _constant(self, array: np.ndarray) -> str:
        """An initializer. Equal ones are stored once, as for a cell that runs many steps."""
        array = np.asarray(array, order="C")
        key = array.shape, array.dtype, hashlib.sha256(array.data).digest()
        if key not in self._constants:
            self._bytes += array.nbytes
            if self._bytes > _LARGEST:
                raise ValueError(
                    "export_onnx: the weights exceed the 2 GiB that an ONNX file holds; export the "
                    "model in parts"
                )
            name = f"constant_{len(self._constants)}"
            self._constants[key] = self._onnx.numpy_helper.from_array(array, name)
        return self._constants[key].name
