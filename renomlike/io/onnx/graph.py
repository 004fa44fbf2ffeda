"""One run of a model as a list of ONNX operators, with that run's shapes."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...base.layout import Shape

FLOAT, INT64, BOOL = 1, 7, 9  # ONNX's element types.

_ARITHMETIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "positive": "Identity",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "rint": "Round",
    **{name: name.title() for name in "exp log sqrt reciprocal sign floor ceil".split()},
    **{name: name.title() for name in "sin cos tan sinh cosh tanh".split()},
    **{f"arc{name}": f"A{name}" for name in "sin cos tan sinh cosh tanh".split()},
}
_TESTS = {
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
}
_LOGIC = {"logical_and": "And", "bitwise_and": "And", "logical_or": "Or", "bitwise_or": "Or"}
_LOGIC |= {"logical_not": "Not", "invert": "Not"}
_COMPOSED: dict[str, Any] = {
    "square": lambda x: x * x,
    # Near 0, where adding or taking 1 would lose the digits, these use their series.
    "expm1": lambda x: np.where(abs(x) < 0.02, x * (1 + x * (1 / 2 + x / 6)), np.exp(x) - 1),
    "log1p": lambda x: np.where(abs(x) < 0.02, x * (1 - x * (1 / 2 - x / 3)), np.log(x + 1)),
    "logaddexp": lambda a, b: np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0, -abs(a - b)))),
    "exp2": lambda x: np.exp(x * np.log(2)),
    "log2": lambda x: np.log(x) / np.log(2),
    "log10": lambda x: np.log(x) / np.log(10),
    "not_equal": lambda a, b: ~(a == b),
}


class Unsupported(Exception):
    """What is being converted has no ONNX form. The message says which part."""


class Step(NamedTuple):
    """An ONNX node. Each input is a `Value`, a constant array, or None to leave it out."""

    operator: str
    inputs: list[Any]
    outputs: list[str]
    attributes: dict[str, Any]
    origin: str


class Value(NDArrayOperatorsMixin):
    """A tensor that depends on the inputs. Elementwise NumPy formulas on it add operators.

    Attributes:
        shape: Known for the inputs and for the results of whole ops.
        source: The value that this was cast from, so that ids need not pass through floats.
    """

    shape: Shape
    source: "Value | None" = None

    def __init__(self, graph: "Graph", name: str, kind: int = FLOAT) -> None:
        self.graph, self.name, self.kind = graph, name, kind

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        name, graph = ufunc.__name__, self.graph
        if method == "__call__" and not kwargs:
            if name in _COMPOSED:
                return _COMPOSED[name](*args)
            for operators, takes, gives in (
                (_ARITHMETIC, FLOAT, FLOAT),
                (_TESTS, FLOAT, BOOL),
                (_LOGIC, BOOL, BOOL),
            ):
                if name in operators:
                    inputs = [graph.cast(value, takes) for value in args]
                    return graph.add(operators[name], *inputs, kind=gives)
        raise Unsupported(f"np.{name}")

    def __array_function__(
        self, function: Callable, types: Iterable[type], args: tuple, kwargs: dict[str, object]
    ) -> Any:
        if function is np.where:
            return self.graph.add("Where", *map(self.graph.cast, args, (BOOL, FLOAT, FLOAT)))
        if function is np.clip:
            return np.minimum(np.maximum(args[0], args[1]), args[2])
        raise Unsupported(f"np.{function.__name__}")

    def __bool__(self) -> bool:
        raise Unsupported("a branch on a value")


Operand = Value | np.ndarray
"""An input of an operator: what depends on the model's inputs, or a constant."""


class Graph:
    """The operators in order.

    Attributes:
        origin: The op that is being converted and the user's line, for messages.
        table_rows: The length of the shortest table whose ids depend on the inputs, if any.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.origin = ""
        self.table_rows: int | None = None

    def add_several(
        self, operator: str, count: int, *inputs: Any, kind: int = FLOAT, **attributes: object
    ) -> list[Value]:
        """Append an operator with ``count`` results. A list or tuple is an int64 constant."""
        names = [f"{operator}_{len(self.steps)}_{k}" for k in range(count)]
        operands = [np.array(x, np.int64) if isinstance(x, list | tuple) else x for x in inputs]
        self.steps.append(Step(operator, operands, names, attributes, self.origin))
        return [Value(self, name, kind) for name in names]

    def add(self, operator: str, *inputs: Any, kind: int = FLOAT, **attributes: object) -> Value:
        return self.add_several(operator, 1, *inputs, kind=kind, **attributes)[0]

    def cast(self, x: Any, kind: int) -> Any:
        if not isinstance(x, Value):
            return np.asarray(x, {FLOAT: np.float32, INT64: np.int64, BOOL: np.bool_}[kind])
        for candidate in (x, x.source):
            if candidate is not None and candidate.kind == kind:
                return candidate
        result = self.add("Cast", x, kind=kind, to=kind)
        result.source = x
        return result

    def reshape(self, x: Any, shape: Shape) -> Any:
        if not isinstance(x, Value):
            return x.reshape(shape)
        return self.add("Reshape", x, shape, kind=x.kind, allowzero=1)

    def transpose(self, x: Any, *axes: int) -> Any:
        if not isinstance(x, Value):
            return x.transpose(axes)
        return self.add("Transpose", x, perm=axes) if axes else x

    def split(self, x: Any, count: int, axis: int) -> list[Value]:
        return self.add_several("Split", count, x, axis=axis, num_outputs=count)

    def slice(self, x: Any, slices: dict[int, Any]) -> Any:
        """Slices by axis. Their ends go in as they are, to be clamped to the real batch size."""
        if not slices:
            return x
        rows = []
        for axis, part in slices.items():
            step = part.step or 1
            first, beyond = (0, 2**63 - 1) if step > 0 else (-1, -(2**63))
            start = first if part.start is None else part.start
            rows.append((start, beyond if part.stop is None else part.stop, axis, step))
        return self.add("Slice", x, *zip(*rows, strict=True))
