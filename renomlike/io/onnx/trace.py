"""Running a model while each op that depends on its inputs is converted."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...base import trees
from ...base.scopes import Scope
from ...core import Node, modes
from ...core.dispatch import to_value
from ...core.inputs import gather_lists, holds_nodes
from ...core.interception import Interceptor, Run, intercepting
from ...cuda import disable_cuda, runtime
from ...layers.model import Model
from .graph import BOOL, FLOAT, INT64, Graph, Unsupported, Value
from .masks import TracedMask, as_arrays, as_nodes
from .ops import TRAINING_ONLY, converter_for


@contextlib.contextmanager
def at_inference(model: Model) -> Iterator[None]:
    """On the CPU and in inference mode, after which each layer is back in its own mode."""
    try:
        with model._inferring(True), disable_cuda(), modes.no_grad():
            yield
    finally:
        model.truncate()


class _Tracer(Interceptor):
    def __init__(self) -> None:
        self.graph = Graph()
        self._followed: dict[int, tuple[Node, Value]] = {}
        self._inside_op = False

    def follow(self, node: Node, value: Value) -> Node:
        value.shape = node.shape
        self._followed[id(node)] = node, value
        # Every read of a Node's values goes through this method.
        vars(node)["_host_value"] = functools.partial(self._read, node)
        return node

    def release(self) -> None:
        for node, _ in self._followed.values():
            del vars(node)["_host_value"]
            vars(node).pop("traced", None)

    def _read(self, node: Node) -> np.ndarray:
        if not self._inside_op:
            raise TypeError(
                f"export_onnx: {runtime.user_line()} takes values that depend on the input out of "
                "the graph, as a comparison, a mask, lengths or as_ndarray() do, and the file "
                "would freeze them; compute this with ops on Nodes, or outside the exported model"
            )
        return type(node)._host_value(node)

    def operand(self, given: object) -> Any:
        """A `Value`, a constant array, or None."""
        if id(given) in self._followed:
            return self._followed[id(given)][1]
        if given is None:
            return None
        array = given._host_value() if isinstance(given, Node) else np.array(to_value(given))
        return np.asarray(array, np.float32)

    def forward(self, op: Any, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        if self._inside_op:
            return run()
        inputs, traced = as_nodes((inputs, options))
        convert, where = converter_for(op), f"{op.__name__} at {runtime.user_line()}"
        if op in TRAINING_ONLY:
            raise TypeError(f"export_onnx: cannot export {where}; {TRAINING_ONLY[op]}")
        if not any(id(node) in self._followed for node in trees.leaves((inputs, traced), Node)):
            return self._run(run)  # Its result is a constant.
        if convert is None:
            raise TypeError(
                f"export_onnx: cannot export {where}; build it from other ops, or keep it outside "
                "the exported model"
            )
        if any(map(holds_nodes, inputs)):
            return op.apply(*gather_lists(inputs), **options)
        if trees.leaves(options, TracedMask):
            run = functools.partial(op.apply, *inputs, **as_arrays(options))
        result, self.graph.origin = self._run(run), where
        operands = trees.map_leaves(self.operand, traced, Node)
        nodes = trees.leaves(result)
        try:
            values = convert(self.graph, nodes[0].shape, *map(self.operand, inputs), **operands)
        except Unsupported as error:
            raise TypeError(
                f"export_onnx: cannot export {where}, because of {error}; build it from other ops, "
                "or keep it outside the exported model"
            ) from None
        for node, value in zip(nodes, trees.leaves(values), strict=True):
            self.follow(node, self.graph.cast(value, FLOAT))
        return result

    def _run(self, run: Run) -> Any:
        with Scope(self, _inside_op=True):
            return run()


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{k}" for k in range(count)]


def _outputs(result: object) -> list[Node]:
    for leaf in trees.leaves(result):
        if not isinstance(leaf, Node):
            raise TypeError(
                f"export_onnx: the model returns a {type(leaf).__name__}; return Nodes, alone or "
                "in tuples, lists and dicts"
            )
    return trees.leaves(result)


def trace(model: Model, examples: list[np.ndarray]) -> Graph:
    """What the model does to these inputs."""
    tracer = _Tracer()
    graph, arguments = tracer.graph, []
    for name, example in zip(_names("input", len(examples)), examples, strict=True):
        value = Value(graph, name, {"f": FLOAT, "b": BOOL}.get(example.dtype.kind, INT64))
        value.shape = example.shape
        graph.inputs.append(value)
        node = tracer.follow(Node(example), graph.cast(value, FLOAT))
        if value.kind == INT64:  # For a model that takes a mask of integers, as tokenizers give it.
            vars(node)["traced"] = node
        arguments.append(TracedMask.of(node) if value.kind == BOOL else node)
    model.truncate()
    try:
        with intercepting(tracer), np.errstate(all="ignore"):
            results = _outputs(as_nodes(model(*arguments)))
    finally:
        tracer.release()
    if not any(isinstance(tracer.operand(node), Value) for node in results):
        raise ValueError(
            "export_onnx: no output depends on the input through ops on Nodes; look for a call "
            "that leaves the graph, such as np.asarray(x)"
        )
    graph.origin = "the model's result"
    for name, node in zip(_names("output", len(results)), results, strict=True):
        output = graph.add("Identity", tracer.operand(node))
        output.name = graph.steps[-1].outputs[0] = name
        output.shape = node.shape
        graph.outputs.append(output)
    return graph
