"""Models: trees of parameters that are called like functions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np

from ..base import trees
from ..core import Node, Variable, modes
from ..core.grads import Grads
from ..core.interception import intercepted
from ..cuda import runtime, switch
from ..io import hdf5
from ..io.atomic import FilePath
from . import loading, saving
from .params import Params
from .summary import Summary, describe
from .tree import Branch, Path

_SETTINGS = frozenset({bool, int, float, str, np.float32, np.float64})


def _real_on_host(node: Node) -> Node:
    return node if node._tracked else node._real_on_host()


def _converted(node: Node, dtype: Any) -> Node:
    result = (Variable if isinstance(node, Variable) else Node)._adopt(
        node.as_ndarray().astype(dtype)
    )
    result._auto_update, result.weight_decay = node._auto_update, node.weight_decay
    return result


class Model(Branch):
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
            watch.guard(self, Model._replay_state)
        if mode.in_model and not mode.interceptors:
            return self.forward(*args, **kwargs)
        outermost, mode.in_model = not mode.in_model, True
        try:
            result = self._intercepted_forward(args, kwargs)
        finally:
            mode.in_model = not outermost
        # What users hand to other libraries must be real in host memory.
        real = outermost and runtime.active and watch is None
        return trees.map_leaves(_real_on_host, result, Node) if real else result

    def _intercepted_forward(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        def run() -> Any:
            if self._device_id is None:
                return self.forward(*args, **kwargs)
            with switch.use_device(self._device_id):
                return self.forward(*args, **kwargs)

        return intercepted("model", run, self, args)

    def _replay_state(self) -> tuple[Any, ...]:
        """What a captured step depends on: the children, and attributes such as ``inference``."""
        state = [
            value if type(value) in _SETTINGS else id(value)
            for name, value in self.__dict__.items()
            if name != "inference" and (type(value) in _SETTINGS or isinstance(value, Model))
        ]
        return self.inference, *state

    # ---- The tree ----

    def _loose_variables(self) -> list[tuple[str, Variable]]:
        """The Variables in attributes, lists and dicts, but for those that are SERIALIZED."""
        held = self._held(Variable)
        return [entry for entry in held if entry[0] not in self.SERIALIZED]

    def iter_models(self) -> Iterator["Model"]:
        """This model, then its descendants, depth first."""
        return iter(self._models())

    def parameters(self) -> dict[str, Node]:
        """Every parameter in the tree, once, by dotted name such as ``"l0.w"``."""
        return self._by_dotted_name(lambda model: model.params)

    def _own_trained_nodes(self) -> dict[str, Node]:
        """``params``, and the Variables in attributes, lists and dicts that updates change."""
        held = {name: v for name, v in self._held(Variable) if v._auto_update and not v._owners}
        return held | self.params

    def _trained_nodes(self) -> dict[str, Node]:
        """`parameters` with those too."""
        return self._by_dotted_name(Model._own_trained_nodes)

    def _by_dotted_name(self, own: Callable[["Model"], dict[str, Node]]) -> dict[str, Node]:
        found: dict[int, tuple[str, Node]] = {}
        for path, model in self._walk():
            for name, node in own(model).items():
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

    def summary(self, *inputs: Any, **options: Any) -> Summary:
        """A table of the layers, their parameters' shapes and their counts. Print it.

        Given a batch of inputs, it also shows each layer's output shape and sizes the weights that
        do not exist yet. It runs a copy for that, so the model does not change.

        Example:
            >>> rm.Sequential([rm.Dense(4), rm.Relu()]).summary(np.ones((2, 3))).parameters
            16
        """
        return Summary(self, inputs, options)

    def __repr__(self) -> str:
        return describe(self)

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    # ---- Modes ----

    @contextmanager
    def _switched(self, name: str) -> Iterator[Self]:
        switches = [model.params._switches for model in self._models()]
        before = [getattr(each, name) for each in switches]
        for each in switches:
            setattr(each, name, True)
        try:
            yield self
        finally:
            for each, value in zip(switches, before, strict=True):
                setattr(each, name, value)

    @contextmanager
    def _inferring(self, flag: bool) -> Iterator[None]:
        """Set ``inference`` throughout the tree, and give each model its own back afterwards."""
        before = [(model, model.inference) for model in self._models()]
        self.set_models(inference=flag)
        try:
            yield
        finally:
            for model, value in before:
                model.inference = value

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
        for model in self.iter_models():
            for name, value in attributes.items():
                setattr(model, name, value)

    def set_initializer(self, initializer: Callable[..., Any]) -> None:
        """Use this initializer for every weight in the tree that is created from now on."""
        self.set_models(_initializer=initializer)

    def truncate(self) -> None:
        """Reset the recurrent state throughout the tree."""
        switches = self.params._switches
        if not switches.truncating:  # A child may refer back to its parent.
            switches.truncating = True
            try:
                for _, child in self._children():
                    child.truncate()
            finally:
                switches.truncating = False

    def detach_graph(self) -> None:
        """Forget the history of every parameter in the tree."""
        for node in self.parameters().values():
            node.detach_graph()

    # ---- Files ----

    def save(self, filename: FilePath) -> None:
        """Write the tree's Variables and ``SERIALIZED`` attributes, in ReNom's HDF5 layout.

        The architecture is not stored. A kill or a full disk leaves the old file whole.

        Example:
            >>> import tempfile
            >>> model = rm.Dense(2)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     rm.Dense(2, input_size=(3,)).save(f"{folder}/dense.h5")
            ...     model.load(f"{folder}/dense.h5")
            >>> model.params.w.shape
            (3, 2)
        """
        hdf5.write(filename, saving.to_tree(self))

    def load(self, filename: FilePath) -> None:
        """Read what `save`, `save_checkpoint` or ReNom wrote. The model need not be built.

        Values are copied into the Variables that exist, so optimizers and captured steps stay
        attached. All is checked before anything changes, and no code from the file is run.

        Raises:
            ValueError: The file is truncated, foreign or newer, or does not fit this model.
        """
        with loading.reporting("load", filename):
            loading.Loading(self, hdf5.read(filename, ("values", "types"))).commit()

    # ---- Types, replicas and devices ----

    def astype(self, dtype: Any) -> Self:
        """Keep the tree's ``params`` in another float type from now on, and return the model.

        Each is replaced by a new Variable, so call this after the weights are built and before
        training. In 16 bits, train with an optimizer's ``stochastic_rounding=True``.

        Args:
            dtype: ``"bfloat16"``, ``"float16"``, ``"float32"`` or ``"float64"``.

        Example:
            >>> rm.Dense(2, input_size=(3,)).astype("float16").params.w.dtype
            dtype('float16')
        """
        name = str(getattr(dtype, "__name__", dtype))
        if name not in ("bfloat16", "float16", "float32", "float64"):
            raise ValueError(
                f"astype: dtype must be bfloat16, float16, float32 or float64, not {dtype!r}"
            )
        old = self.parameters().values()
        if not old:
            raise ValueError("astype: the model has no weights yet; call it on a batch first")
        target = loading.sixteen_bits(name) if name.endswith("16") else np.dtype(name)
        new = {id(node): _converted(node, target) for node in old if node.dtype != target}
        for model in self.iter_models():
            model.params.update({k: new[id(v)] for k, v in model.params.items() if id(v) in new})
        return self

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
