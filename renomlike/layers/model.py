"""Models: trees of parameters that are called like functions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np

from ..core import Node, modes
from ..core.grads import Grads
from ..core.table import map_nodes
from ..cuda import runtime, switch
from .params import Params

Path = tuple[str, ...]
_CONTAINERS = (list, tuple, dict)
_SETTINGS = frozenset({bool, int, float, str, np.float32, np.float64})


def _models_in(name: str, container: Any) -> Iterator[tuple[str, "Model"]]:
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, Model):
            yield f"{name}.{key}", item
        elif isinstance(item, _CONTAINERS):
            yield from _models_in(f"{name}.{key}", item)


def _real_on_host(node: Node) -> Node:
    return node if node._tracked else node._real_on_host()


class Model:
    """Base class for networks: define ``forward``, and keep layers in attributes, lists or dicts.

    There is no need to call ``super().__init__()``.

    Attributes:
        inference: Whether dropout and batch norm act as at test time. Set it with `set_models`.
        SERIALIZED: Names of the attributes that are saved beside ``params``.

    Example:
        >>> class Net(rm.Model):
        ...     def __init__(self):
        ...         self.hidden, self.out = rm.Dense(8), rm.Dense(1)
        ...     def forward(self, x):
        ...         return self.out(rm.relu(self.hidden(x)))
        >>> model = Net()
        >>> with model.train():
        ...     loss = rm.mean_squared_error(model(np.ones((4, 3))), np.zeros((4, 1)))
        >>> loss.grad().update(rm.Sgd())
    """

    inference = False
    SERIALIZED: tuple[str, ...] = ()
    _device_id: int | None = None

    def __init__(self) -> None:
        pass

    @property
    def params(self) -> Params:
        """This model's own parameters, by name or attribute. A whole dict can be assigned."""
        try:
            return self.__dict__["_params"]
        except KeyError:
            return self.__dict__.setdefault("_params", Params())

    @params.setter
    def params(self, items: Any) -> None:
        self.params.replace(items)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the model itself, not this."""
        raise TypeError(f"{type(self).__name__} cannot be called; define forward(self, x)")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watch, mode = runtime.local.watch, modes.current
        if watch is not None:
            watch.guard(self, Model._settings)
        if mode.in_model and not mode.observers:
            return self.forward(*args, **kwargs)
        outermost, mode.in_model = not mode.in_model, True
        try:
            result = self._observed_forward(args, kwargs)
        finally:
            mode.in_model = not outermost
        # What users hand to other libraries must be real in host memory.
        real = outermost and runtime.active and watch is None
        return map_nodes(_real_on_host, result) if real else result

    def _observed_forward(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        def run() -> Any:
            if self._device_id is None:
                return self.forward(*args, **kwargs)
            with switch.use_device(self._device_id):
                return self.forward(*args, **kwargs)

        return modes.observed("model", run, self, args)

    def _settings(self) -> tuple[Any, ...]:
        """What a captured step depends on: the children, and attributes such as ``inference``."""
        state = [
            value if type(value) in _SETTINGS else id(value)
            for name, value in self.__dict__.items()
            if name != "inference" and (type(value) in _SETTINGS or isinstance(value, Model))
        ]
        return self.inference, *state

    # ---- The tree ----

    def _children(self) -> list[tuple[str, "Model"]]:
        """Each child once: by its attribute name if it has one, else as ``blocks.0``."""
        found: dict[int, tuple[str, Model]] = {}
        containers = []
        for name, value in self.__dict__.items():
            if isinstance(value, Model):
                found.setdefault(id(value), (name, value))
            elif type(value) is not Params and isinstance(value, _CONTAINERS):
                containers.append((name, value))
        for name, value in containers:
            for entry in _models_in(name, value):
                found.setdefault(id(entry[1]), entry)
        return list(found.values())

    def _walk(self) -> Iterator[tuple[Path, "Model"]]:
        """This model and its descendants with their paths, depth first, each once."""
        stack: list[tuple[Path, Model]] = [(("root",), self)]
        seen = set()
        while stack:
            path, model = stack.pop()
            if id(model) not in seen:
                seen.add(id(model))
                yield path, model
                stack += [((*path, name), child) for name, child in reversed(model._children())]

    def iter_models(self) -> Iterator["Model"]:
        """This model, then its descendants, depth first."""
        return (model for _, model in self._walk())

    def parameters(self) -> dict[str, Node]:
        """Every parameter in the tree, once, by dotted name such as ``"l0.w"``."""
        found: dict[int, tuple[str, Node]] = {}
        for path, model in self._walk():
            for name, node in model.params.items():
                found.setdefault(id(node), (".".join((*path[1:], name)), node))
        return dict(found.values())

    def _serialized(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.SERIALIZED if hasattr(self, name)}

    def values(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """``(children, params, serialized)``, where ``children`` maps names to such triples."""
        triples: dict[Path, Any] = {}
        for path, params, serialized in self.flatten_values():
            triples[path] = {}, params, serialized
            if len(path) > 1:
                triples[path[:-1]][0][path[-1]] = triples[path]
        return triples[("root",)]

    def flatten_values(self) -> list[tuple[Path, dict[str, Any], dict[str, Any]]]:
        """``(path, params, serialized)`` for each model, with paths like ``("root", "l0")``."""
        return [(path, dict(model.params), model._serialized()) for path, model in self._walk()]

    def _paired_with(self, name: str, other: "Model") -> list[tuple["Model", "Model"]]:
        ours, theirs = dict(self._walk()), dict(other._walk())
        for path in theirs.keys() - ours.keys():
            raise ValueError(
                f"{name}: {type(other).__name__} has {'.'.join(path)} but this "
                f"{type(self).__name__} does not; both must have the same architecture"
            )
        return [(ours[path], model) for path, model in theirs.items()]

    # ---- Modes ----

    @contextmanager
    def _switched(self, name: str) -> Iterator[Self]:
        switches = [model.params._switches for _, model in self._walk()]
        before = [getattr(each, name) for each in switches]
        for each in switches:
            setattr(each, name, True)
        try:
            yield self
        finally:
            for each, value in zip(switches, before, strict=True):
                setattr(each, name, value)

    def train(self) -> AbstractContextManager[Self]:
        """Record the graph from this tree's parameters inside a ``with`` block.

        It does not change ``inference``.
        """
        return self._switched("training")

    def prevent_update(self) -> AbstractContextManager[Self]:
        """Keep ``Grads.update`` away from this tree's parameters inside a ``with`` block."""
        return self._switched("frozen")

    def set_auto_update(self, flag: bool) -> None:
        """`train` as a lasting setting."""
        for model in self.iter_models():
            model.params._switches.training = bool(flag)

    def set_prevent_update(self, flag: bool) -> None:
        """`prevent_update` as a lasting setting."""
        for model in self.iter_models():
            model.params._switches.frozen = bool(flag)

    @property
    def auto_update(self) -> bool:
        """Whether this model, not counting its children, is being trained."""
        return self.params._switches.training

    @auto_update.setter
    def auto_update(self, flag: bool) -> None:
        self.params._switches.training = bool(flag)

    def set_models(self, **attributes: Any) -> None:
        """Set attributes throughout the tree, as in ``set_models(inference=True)``."""
        for model in list(self.iter_models()):
            for name, value in attributes.items():
                setattr(model, name, value)

    def set_initializer(self, initializer: Callable[..., Any]) -> None:
        """Use this initializer for every weight in the tree that is created from now on."""
        self.set_models(_initializer=initializer)

    def truncate(self) -> None:
        """Reset the recurrent state throughout the tree."""
        for _, child in self._children():
            child.truncate()

    def detach_graph(self) -> None:
        """Forget the history of every parameter in the tree."""
        for node in self.parameters().values():
            node.detach_graph()

    # ---- Replicas and devices ----

    def copy_params(self, src: "Model") -> None:
        """Copy the values and ``_auto_update`` flags of another model's parameters, by path.

        Missing parameters are created. Batch-norm statistics are not copied.
        """
        pairs = [
            (ours.params, name, node)
            for ours, theirs in self._paired_with("copy_params", src)
            for name, node in theirs.params.items()
        ]
        for params, name, node in pairs:
            if name in params and params[name].shape != node.shape:
                raise ValueError(
                    f"copy_params: {name!r} is {node.shape} in the source but {params[name].shape} "
                    "here; both must have the same architecture"
                )
        for params, name, node in pairs:
            if name in params:
                params[name].copy_from(node)
                params[name]._auto_update = node._auto_update
            else:
                params[name] = node.copy()

    def join_grads(self, grads: Grads, others: Iterable[tuple["Model", Grads]]) -> None:
        """Add to ``grads`` the gradients of replicas, given as ``(replica, its Grads)``."""
        for replica, theirs in others:
            for ours, model in self._paired_with("join_grads", replica):
                for name, node in model.params.items():
                    gradient = theirs.get(node, None)
                    if gradient is not None:
                        grads.add(ours.params[name], gradient)

    def set_gpu(self, device_id: int) -> None:
        """Run on this GPU when called as the outermost model."""
        self.set_models(_device_id=device_id)

    @property
    def device_id(self) -> int:
        """The GPU chosen with `set_gpu`; 0 by default."""
        return self._device_id or 0

    def sync(self) -> None:
        """Wait until this model's GPU has finished its work."""
        if runtime.active:
            with switch.use_device(self.device_id):
                switch.cuDeviceSynchronize()
