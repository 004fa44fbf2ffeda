"""Data-parallel training: each process has the whole model and a part of every batch."""

import contextlib
import hashlib
import os
import shlex
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..base import trees
from ..base.dtypes import FLOAT32, promote
from ..base.scopes import Scope
from ..base.types import Array
from ..core import Grads, Node, Variable, to_value
from ..core.interception import Interceptor, Run, intercepting
from ..cuda import arrays, runtime, switch
from ..cuda.lowering import fusion
from ..data import batches
from ..layers.model import Model, weights
from ..layers.parametrized import is_built, positive
from .job import current_job

_ALIGNMENT = 4  # Elements, so that each gradient in a bucket starts on 16 bytes.


def _outline(parameters: dict[str, Node]) -> list[Any]:
    return [(name, node.shape, node.dtype.char) for name, node in parameters.items()]


def _saved_arrays(layer: Model) -> dict[str, Any]:
    saved = layer._serialized().items()
    return {k: v for k, v in saved if isinstance(v, np.ndarray) and not isinstance(v, Variable)}


def _buckets(nodes: Sequence[Node], limit: int) -> Iterator[list[Node]]:
    """Runs of one type, each within ``limit`` bytes unless it is a single node."""
    bucket: list[Node] = []
    size = 0
    for node in nodes:
        if bucket and (size + node.nbytes > limit or node.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(node)
        size += node.nbytes
    if bucket:
        yield bucket


def _put_scaled(target: Array, gradient: Array, factor: float) -> None:
    if runtime.on_device(target):
        operands = arrays.to_device(gradient, True), factor
        fusion.write(target, fusion.defer(np.multiply, operands, target.shape, target.dtype))
    else:
        np.multiply(arrays.to_device(gradient, False), factor, out=target)


class _FirstUse(Interceptor):
    """Has lazy weights broadcast after they are made, and before any op reads them."""

    def __init__(self, owner: "DataParallel") -> None:
        self.owner = owner

    def forward(self, op: type, inputs: tuple, options: dict[str, object], run: Run) -> Any:
        if any(
            node._owners and id(node) not in self.owner._shared
            for node in trees.leaves(inputs, Node)
        ):
            self.owner._share_new()
        return run()


class DataParallel:
    """A model that the processes of ``mpiexec -n N python train.py`` train together.

    It stands in for the model: calls and attributes pass through. Every rank starts from rank 0's
    weights, lazy ones too, and uses its own GPU. If a rank raises an exception that nothing
    catches, the whole job ends. Without ``mpiexec`` there is one rank, and MPI is not needed.

    All ranks must make the same calls of its methods, in the same order.

    Args:
        model: The model, built or not.
        ranks: How many ranks there must be. By default any number will do.
        bucket_bytes: How many bytes of gradients to send at once.

    Attributes:
        wrapped: The model itself.
        rank: This process's number, from 0.
        size: The number of processes.

    Example:
        >>> model = rm.DataParallel(rm.Dense(1))
        >>> x, t = model.shard(np.ones((8, 3)), np.zeros((8, 1)))
        >>> with model.train():
        ...     loss = rm.mean_squared_error(model(x), t)
        >>> model.average(loss.grad()).update(rm.Sgd())
    """

    _OWN = frozenset("_bucket_bytes _inside _job _rows _shared _stepped rank size wrapped".split())

    def __init__(
        self, model: Model, ranks: int | None = None, bucket_bytes: int = 32 << 20
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"DataParallel: needs a Model, not {type(model).__name__}")
        self.wrapped, self._bucket_bytes = model, positive(self, "bucket_bytes", bucket_bytes)
        self._job = job = current_job()
        self.rank, self.size = job.rank, job.size
        if ranks is not None and positive(self, "ranks", ranks) != job.size:
            script = sys.argv if sys.argv[0].endswith(".py") else ["train.py"]
            raise ValueError(
                f"DataParallel: {ranks} ranks are asked for but the job has {job.size}; start it "
                f"with: mpiexec -n {ranks} python {shlex.join(script)}"
            )
        self._rows, self._stepped, self._inside = 1, False, False
        self._shared: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        device = job.own_gpu()
        if device is not None:
            for node in model.parameters().values():
                node.release_gpu()
            switch.cuSetDevice(device)
        self.broadcast()

    # ---- Standing in for the model ----

    def __getattr__(self, name: str) -> Any:
        if name in DataParallel._OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in DataParallel._OWN:
            object.__setattr__(self, name, value)
        else:
            setattr(self.wrapped, name, value)

    def __getitem__(self, index: object) -> Any:
        return self.wrapped[index]  # type: ignore[index]

    def __reduce__(self) -> tuple:
        raise TypeError("DataParallel belongs to its job; copy or pickle its `wrapped` model")

    def __call__(self, *args: object, **kwargs: object) -> Any:
        with self._sharing():
            return self.wrapped(*args, **kwargs)

    @contextlib.contextmanager
    def train(self) -> Iterator["DataParallel"]:
        """`Model.train`. Weights that are made inside the block are rank 0's on every rank."""
        with self._sharing(), self.wrapped.train():
            yield self

    def save(self, filename: str | os.PathLike[str]) -> None:
        """`Model.save` on rank 0 alone. The other ranks wait until the file is there."""
        self.once(lambda: self.wrapped.save(filename))

    # ---- Weights ----

    def broadcast(self) -> None:
        """Give every rank the parameters and the other state of rank 0."""
        self._share(self.wrapped.parameters())
        found = weights.slots(self.wrapped)
        self._share_state({slot.name: slot.node for slot in found if not slot.is_parameter})

    def _parameters(self) -> dict[str, Node]:
        """What is averaged. A Variable that ``forward`` stores in an attribute may be its data."""
        found = self.wrapped.parameters().items()
        return {name: node for name, node in found if node._owners or id(node) in self._shared}

    def _share_state(self, more: Mapping[str, Node] | None = None) -> None:
        """Give every rank rank 0's running statistics and saved arrays, and these Nodes' values."""
        if self.size == 1:
            return
        nodes = {**weights.statistics(self.wrapped), **(more or {})}
        layers = dict(self.wrapped._walk())
        values, attributes = self.once(
            lambda: (
                {name: node.as_ndarray() for name, node in nodes.items()},
                {path: _saved_arrays(layer) for path, layer in layers.items()},
            )
        )
        if self.rank:
            for path in attributes.keys() & layers.keys():
                for name, value in attributes[path].items():
                    setattr(layers[path], name, value)
            for name, node in nodes.items():
                if name in values and values[name].shape == node.shape:  # Else it is a batch's.
                    node.copy_from(values[name])

    def _share(self, parameters: dict[str, Node]) -> None:
        self._require_same("broadcast()", parameters)
        for node in parameters.values():
            if self.size > 1:
                values = node.as_ndarray()
                self._job.broadcast(values)
                if self.rank:
                    node.copy_from(values)
            self._shared[id(node)] = node

    def _require_same(self, place: str, parameters: dict[str, Node]) -> None:
        first, *outlines = self._job.meet(place, _outline(parameters))
        for rank, outline in enumerate(outlines, 1):
            if outline != first:
                names = sorted({entry[0] for entry in set(first) ^ set(outline)})
                raise ValueError(
                    f"DataParallel: ranks 0 and {rank} differ in the parameters "
                    f"{names or 'order'}; build, load and call the same model on every rank"
                )

    def _unshared(self, parameters: dict[str, Node]) -> dict[str, Node]:
        return {name: node for name, node in parameters.items() if id(node) not in self._shared}

    def _share_new(self) -> None:
        new = self._unshared(self.wrapped.parameters())
        if new:
            self._share(new)

    @contextlib.contextmanager
    def _sharing(self) -> Iterator[None]:
        if self._inside:
            yield
            return
        self._share_new()
        built = self._stepped and is_built(self.wrapped)
        first_use = contextlib.nullcontext() if built else intercepting(_FirstUse(self))
        with Scope(self, _inside=True), first_use:
            yield
        if not built:
            self._share_new()

    # ---- Data and gradients ----

    def shard(self, *batch: object) -> Any:
        """This rank's rows of each array of a batch, which is the same on every rank.

        The arrays may be in tuples and dicts.

        The parts differ by at most one row, and `average` and `mean` weight them accordingly. If
        there are more ranks than rows, the spare ones get the first row with a weight of 0, so that
        no model has to cope with an empty batch.
        """
        lengths = [length for part in batch for length in batches.lengths(part)]
        if len(set(lengths)) != 1 or lengths[0] == 0:
            raise ValueError(
                f"DataParallel: shard got arrays of lengths {lengths}; give one or more, all with "
                "the same number of rows and at least one"
            )
        each, extra = divmod(lengths[0], self.size)
        start = self.rank * each + min(self.rank, extra)
        self._rows = each + (self.rank < extra)
        rows = slice(start, start + self._rows) if self._rows else slice(1)
        parts = tuple(batches.map_columns(lambda column: column[rows], part) for part in batch)
        return parts if len(batch) > 1 else parts[0]

    def _weight(self, rows: int | None) -> int:
        return self._rows if rows is None else positive(self, "rows", rows, 0)

    @staticmethod
    def _total(counts: Sequence[int]) -> int:
        if not any(counts):
            raise ValueError("DataParallel: every rank has 0 rows, so there is nothing to average")
        return sum(counts)

    def average(self, grads: Grads, rows: int | None = None) -> Grads:
        """Turn the gradients of this rank's mean loss into those of the whole batch's, in place.

        Only the wrapped model's parameters are averaged. One that some ranks did not reach counts
        as 0 there.

        Args:
            grads: This rank's gradients. They are returned.
            rows: How many terms this rank's loss is the mean of; by default those of the last
                `shard`, and without one all ranks count the same.
        """
        if not isinstance(grads, Grads):
            raise TypeError(f"DataParallel: average takes loss.grad(), not {type(grads).__name__}")
        parameters, rows = self._parameters(), self._weight(rows)
        if new := self._unshared(parameters):
            raise ValueError(
                f"DataParallel: {list(new)} were made outside its train(), so the ranks may have "
                "used different values; use `with parallel.train()`, or call broadcast() first"
            )
        nodes = list(parameters.values())
        reached = bytes([rows > 0 and id(node) in grads._results for node in nodes])
        digest = hashlib.blake2b(repr(_outline(parameters)).encode(), digest_size=8).digest()
        place = f"average() on the {'GPU' if runtime.active else 'CPU'}"
        digests, counts, flags = zip(*self._job.meet(place, (digest, rows, reached)), strict=True)
        if len(set(digests)) > 1:
            self._require_same(place, parameters)
        factor, self._stepped = rows / self._total(counts), True
        wanted = [node for node, *marks in zip(nodes, *flags, strict=True) if any(marks)]
        for bucket in _buckets(wanted, self._bucket_bytes):
            self._sum_bucket(grads, bucket, factor)
        # Every rank must update the same nodes, and add up their norm in the same order.
        ours = set(map(id, nodes))
        grads._auto_updates = [node for node in grads._auto_updates if id(node) not in ours]
        grads._auto_updates += [node for node in wanted if node._auto_update]
        return grads

    def _sum_bucket(self, grads: Grads, nodes: list[Node], factor: float) -> None:
        starts = np.cumsum([0, *(node.size + -node.size % _ALIGNMENT for node in nodes)]).tolist()
        flat = arrays.zeros((starts[-1],), promote(nodes[0].dtype, FLOAT32), runtime.active)
        parts = [flat[i : i + n.size].reshape(n.shape) for i, n in zip(starts, nodes, strict=False)]
        for node, part in zip(nodes, parts, strict=True):
            if factor and id(node) in grads._results:
                _put_scaled(part, grads._raw(node), factor)
        self._job.sum(flat)
        for node, part in zip(nodes, parts, strict=True):
            grads._keep(node, arrays.cast(part, node.dtype))

    def mean(self, value: object, rows: int | None = None) -> Any:
        """The mean of a number or array over the ranks, weighted as in `average`."""
        mine = self._weight(rows), np.asarray(to_value(value), np.float64)
        everyone = self._job.meet("mean()", mine)
        total = self._total([weight for weight, _ in everyone])
        return sum(weight / total * each for weight, each in everyone if weight)

    def once(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Call a function on rank 0 alone. Every rank waits for its result, which is pickled."""
        return self._job.meet("once()", None if self.rank else function(*args, **kwargs))[0]
