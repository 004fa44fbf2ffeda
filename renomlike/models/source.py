"""Making layers from a checkpoint in transformers' format, and turning them back into one."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.layout import Shape
from ..core import Node, Variable
from ..layers.batch_norm import BatchNormalize
from ..layers.conv import Conv2d
from ..layers.dense import Dense
from ..layers.embedding import Lookup
from ..layers.model import Model
from ..layers.model.weights import statistics
from ..layers.norm import LayerNorm, RMSNorm
from ..layers.parametrized import unbuilt

Config = dict[str, Any]
Read = Callable[[str, Shape], np.ndarray]
"""Gives a checkpoint's tensor by its name and the shape that it should have."""

_TILE = 256
_MOST_THREADS = 8


def unsupported(setting: str, value: object, advice: str = "") -> ValueError:
    return ValueError(
        f"from_pretrained: config.json sets {setting} to {value!r}, which is not implemented"
        + (advice and f"; {advice}")
    )


def _transpose(matrix: np.ndarray, out: np.ndarray) -> None:
    """``out[...] = matrix.T``, in pieces that fit the cache and on all cores."""
    bits = f"u{out.itemsize}"  # NumPy moves bfloat16 one call at a time.
    source, target = matrix.view(bits).T, out.view(bits)

    def copy(row: int) -> None:
        for column in range(0, len(matrix), _TILE):
            tile = slice(row, row + _TILE), slice(column, column + _TILE)
            target[tile] = source[tile]

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list(pool.map(copy, range(0, len(out), _TILE)))


@dataclass(frozen=True)
class Stored:
    """How a checkpoint keeps one weight: as tensors that are joined along their first axis.

    Attributes:
        tensors: Their names and shapes.
        transposed: Whether the weight is the transpose of that.
    """

    tensors: tuple[tuple[str, Shape], ...]
    transposed: bool = False

    def columns(self) -> dict[str, slice]:
        """Where each tensor lies in a matrix, by its module's name."""
        runs, start = {}, 0
        for name, shape in self.tensors:
            stop = start + shape[0 if self.transposed else -1]
            runs[name.removesuffix(".weight")], start = slice(start, stop), stop
        return runs

    def load(self, read: Read, dtype: np.dtype) -> np.ndarray:
        parts = (read(*tensor).astype(dtype, copy=False) for tensor in self.tensors)
        if not self.transposed:
            return np.concatenate(list(parts)) if self.tensors[1:] else next(parts)
        runs = list(self.columns().values())
        weight = np.empty((self.tensors[0][1][1], runs[-1].stop), dtype)
        for part, run in zip(parts, runs, strict=True):
            _transpose(part, weight[:, run])
        return weight

    def tensor(self, number: int, weight: Node) -> np.ndarray:
        """One of the tensors, from the weight: the inverse of `load`."""
        values, (_, shape) = weight._host_value(), self.tensors[number]
        start = sum(earlier[0] for _, earlier in self.tensors[:number])
        rows = values.T if self.transposed else values.reshape(-1, *shape[1:])
        return rows[start : start + shape[0]]


def weights_of(model: Model) -> dict[str, Node]:
    """The parameters and the running statistics, by dotted name."""
    return {**model.parameters(), **statistics(model)}


class Source:
    """Makes layers straight from a checkpoint's tensors, and notes which weight came from which.

    A ``name`` is that of a module in transformers, such as ``"layers.0.mlp.up_proj"``.

    Attributes:
        config: The settings, with the family's defaults for those that the file leaves out.
        names: Those of the checkpoint's tensors.
        stored: By the ``id`` of each weight that was made, where it came from.
    """

    def __init__(self, config: Config, names: Sequence[str], read: Read, dtype: np.dtype) -> None:
        self.config, self.names, self.read, self.dtype = config, set(names), read, dtype
        self.stored: dict[int, Stored] = {}

    def require(self, **values: object) -> None:
        """Refuse a model that gives one of these settings another value."""
        for setting, value in values.items():
            if (found := self.config.get(setting)) not in (None, value):
                raise unsupported(setting, found)

    def choose(self, setting: str, choices: Mapping[str, Any]) -> Any:
        """What a setting's value stands for."""
        value = self.config[setting]
        if not isinstance(value, str) or value not in choices:
            raise unsupported(setting, value, f"the choices are {', '.join(choices)}")
        return choices[value]

    def untrained(self) -> "Source":
        """A source of new weights for a head: small random matrices, and biases of zero."""
        spread = self.config.get("initializer_range", 0.02)

        def draw(name: str, shape: Shape) -> np.ndarray:
            return np.random.normal(0, spread, shape) if len(shape) > 1 else np.zeros(shape)

        new = Source(self.config, (), draw, self.dtype)
        new.stored = self.stored
        return new

    def check_all_used(self, spare: str) -> None:
        """Raise if a tensor was not read, unless its name matches the pattern ``spare``."""
        used = {name for stored in self.stored.values() for name, _ in stored.tensors}
        if left := sorted(name for name in self.names - used if not re.search(spare, name)):
            raise ValueError(
                f"from_pretrained: the checkpoint has {len(left)} weights that config.json gives "
                f"no place, such as {', '.join(left[:3])}; check that the two belong together"
            )

    def _variable(self, stored: Stored, shape: Shape | None, decay: float | None) -> Variable:
        values = stored.load(self.read, self.dtype)
        variable = Variable._adopt(values if shape is None else values.reshape(shape))
        variable._auto_update, variable.weight_decay = True, decay
        self.stored[id(variable)] = stored
        return variable

    def variable(self, name: str, *shape: int, decay: float | None = None) -> Variable:
        """One tensor, by its whole name, as it is."""
        return self._variable(Stored(((name, shape),)), None, decay)

    def joined_dense(self, outputs: Mapping[str, int], inputs: int, bias: bool = True) -> Dense:
        """One layer for several that take the same input, so that one product does for all."""
        layer = Dense(sum(outputs.values()), ignore_bias=not bias)
        matrices = tuple((f"{name}.weight", (size, inputs)) for name, size in outputs.items())
        layer.params.w = self._variable(Stored(matrices, transposed=True), None, 0)
        if bias:
            vectors = tuple((f"{name}.bias", (size,)) for name, size in outputs.items())
            layer.params.b = self._variable(Stored(vectors), (1, -1), None)
        return layer

    def dense(self, name: str, outputs: int, inputs: int, bias: bool = True) -> Dense:
        return self.joined_dense({name: outputs}, inputs, bias)

    def plain_dense(self, name: str, outputs: int, inputs: int) -> Dense:
        """A layer whose matrix is stored as ours is, (inputs, outputs)."""
        layer = Dense(outputs)
        layer.params.w = self.variable(f"{name}.weight", inputs, outputs, decay=0)
        layer.params.b = self._variable(Stored(((f"{name}.bias", (outputs,)),)), (1, -1), None)
        return layer

    def lookup(self, name: str, rows: int, width: int) -> Lookup:
        table = self.variable(f"{name}.weight", rows, width)
        with unbuilt():
            layer = Lookup(width, rows)
        layer.params.w = table
        return layer

    def layer_norm(self, name: str, width: int, epsilon: float) -> LayerNorm:
        layer = LayerNorm(epsilon)
        layer.params.w = self.variable(f"{name}.weight", width)
        layer.params.b = self.variable(f"{name}.bias", width)
        return layer

    def rms_norm(self, name: str, width: int, epsilon: float) -> RMSNorm:
        layer = RMSNorm(epsilon)
        layer.params.w = self.variable(f"{name}.weight", width)
        return layer

    def _per_channel(self, name: str, channels: int) -> Variable:
        return self._variable(Stored(((name, (channels,)),)), (1, channels, 1, 1), None)

    def conv(
        self, name: str, shape: Shape, stride: int | Shape, padding: int, bias: bool
    ) -> Conv2d:
        """``shape`` is that of the weight: (outputs, inputs, height, width)."""
        layer = Conv2d(shape[0], shape[2:], padding, stride, ignore_bias=not bias, flip=False)
        layer.params.w = self.variable(f"{name}.weight", *shape, decay=0)
        if bias:
            layer.params.b = self._per_channel(f"{name}.bias", shape[0])
        return layer

    def batch_norm(self, name: str, channels: int) -> BatchNormalize:
        layer = BatchNormalize(momentum=0.1, mode="feature")
        layer.params.w = self._per_channel(f"{name}.weight", channels)
        layer.params.b = self._per_channel(f"{name}.bias", channels)
        for ours, theirs in ("_mov_mean", "running_mean"), ("_mov_std", "running_var"):
            tensor = f"{name}.{theirs}", (channels,)
            setattr(layer, ours, self.read(*tensor).astype(np.float64).reshape(1, -1, 1, 1))
            self.stored[id(layer._running_statistics()[ours])] = Stored((tensor,))
        return layer
