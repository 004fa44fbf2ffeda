"""Models: trees of parameters that are called like functions."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...base.layout import Shape
from ...base.warnings import warn
from ...core import Node, Variable, modes
from ...core.dispatch import copy_of
from ...core.grads import Grads
from ...cuda import runtime, switch
from ...io import hdf5
from ...io.atomic import FilePath
from . import calls, copies, loading, saving, tree, weights
from .calls import Hook, outermost
from .parts import Names, Part, Report
from .summary import Summary, describe
from .switches import Block, switches_of
from .tree import Branch, Path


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
    _STATISTICS: tuple[str, ...] = ()  # Those of them that are learnt, in the weights' shape.
    _built_in = False
    _device_id: int | None = None

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls._built_in = modes.current.built_in
        if isinstance(name := vars(cls).get("SERIALIZED"), str) and name:
            warn(f"SERIALIZED is a string, so {name} is not saved; write ({name!r},)")

    def __init__(self) -> None:
        pass

    def forward(self, *args: object, **kwargs: object) -> Any:
        """The computation. Call the model itself, not this."""
        raise TypeError(f"{type(self).__name__} cannot be called; define forward(self, x)")

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if id(self) in outermost.ids:
            params = self._params
            if not (params._hooks or params._lost or modes.current.interceptors):
                return self.forward(*args, **kwargs)
        return (calls.call if outermost.call is None else calls.call_inside)(self, args, kwargs)

    def add_hook(self, function: Callable[[Any], object]) -> Hook:
        """Call ``function(output)`` after each call of this model, from wherever it is called.

        The output keeps its history, so it can go into a loss or be given to `Grads.get`. What the
        function returns is ignored. Copies of the model have no hooks.

        Returns:
            The hook, which has ``remove()`` and removes itself at the end of a ``with`` block.

        Example:
            >>> model, seen = rm.Sequential([rm.Dense(8), rm.Dense(2)]), []
            >>> with model[0].add_hook(seen.append):
            ...     y = model(np.ones((4, 3)))
            >>> seen[0].shape
            (4, 8)
        """
        return Hook(self, function)

    # ---- The tree ----

    def iter_models(self) -> Iterator["Model"]:
        """This model, then its descendants, depth first."""
        return iter(tree.models(self))

    def parameters(self) -> dict[str, Node]:
        """Every parameter in the tree, once, by dotted name such as ``"l0.w"``.

        They are the items of ``params``, and the Variables in attributes, lists, tuples and dicts
        unless those were made with ``auto_update=False``.
        """
        return weights.parameters(self)

    def _own_parameters(self) -> dict[str, Node]:
        return weights.own_parameters(self)

    _own_among = staticmethod(weights.own_among)

    def _running_statistics(self) -> dict[str, Variable]:
        """The Variables behind the ``SERIALIZED`` attributes that a forward pass moves."""
        return {}

    def _cast_statistics(self, dtype: np.dtype) -> None:
        """Give those Variables the type that suits weights of this one."""

    def _may_hold(self, name: str, shape: Shape, new_shape: Shape) -> bool:
        """Whether a weight that has this shape may be replaced by one of the new shape."""
        return shape == new_shape

    def _stand_ins(self, shapes: dict[str, Shape]) -> dict[str, Node] | None:
        """Weights without values, if it could make ones of these shapes."""
        return None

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

    def summary(self, *inputs: Any, **options: object) -> Summary:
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
    def _inferring(self, flag: bool) -> Iterator[None]:
        """Set ``inference`` throughout the tree, and give each model its own back afterwards."""
        before = [(model, model.inference) for model in tree.models(self)]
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
        return Block(self, "training")

    def prevent_update(self) -> AbstractContextManager[Self]:
        """Keep ``Grads.update`` away from this tree's parameters inside a ``with`` block."""
        return Block(self, "prevented")

    def using_parameters(self, parameters: Mapping[str, ArrayLike]) -> AbstractContextManager[None]:
        """Compute with other values for some of the `parameters` inside a ``with`` block.

        Gradients flow to those values, so one can differentiate through an update. Plain ones take
        their weight's type.

        Example:
            >>> model = rm.Dense(1, input_size=2)
            >>> with model.using_parameters({"w": np.ones((2, 1))}):
            ...     model(np.array([[3.0, 4.0]])).tolist()
            [[7.0]]
        """
        own = weights.parameters(self)
        for name, value in parameters.items():
            if name not in own or np.shape(value) != own[name].shape:
                shapes = {key: weight.shape for key, weight in own.items()}
                raise ValueError(
                    f"using_parameters: got {name!r} of shape {np.shape(value)}; give names and "
                    f"shapes as in parameters(), here {reprlib.repr(shapes)}"
                )
        nodes = {
            name: v if isinstance(v, Node) else Node._adopt(copy_of(name, v, own[name].dtype))
            for name, v in parameters.items()
        }
        return weights.standing_in(self, nodes)

    def set_auto_update(self, flag: bool) -> None:
        """`train` as a lasting setting."""
        for switches in switches_of(self, "training"):
            switches.training = bool(flag)

    def set_prevent_update(self, flag: bool) -> None:
        """`prevent_update` as a lasting setting."""
        for switches in switches_of(self, "prevented"):
            switches.prevented = bool(flag)

    def freeze(self, *names: str) -> Self:
        """Make parameters constants until `unfreeze`, and return the model.

        Unlike `prevent_update`, this saves the work: they get no gradient and no optimizer state,
        and nothing is recorded below the lowest layer that is trained. A frozen layer also freezes
        the weights that it makes or loads later, and a frozen batch norm keeps to its statistics.

        Args:
            *names: Dotted names of layers or parameters, in which ``*`` stands for any text.
                Without any, the whole tree.

        Example:
            >>> model = rm.Sequential([rm.Dense(8), rm.Dense(2)]).freeze().unfreeze("l1")
            >>> with model.train():
            ...     grads = rm.sum(model(np.ones((4, 3)))).grad()
            >>> [name for name, w in model.parameters().items() if grads.get(w, None) is not None]
            ['l1.w', 'l1.b']
        """
        weights.set_frozen("freeze", self, names, True)
        return self

    def unfreeze(self, *names: str) -> Self:
        """Undo `freeze`, for the whole tree or for these names, and return the model."""
        weights.set_frozen("unfreeze", self, names, False)
        return self

    @property
    def auto_update(self) -> bool:
        """Whether this model, not counting its children, is being trained."""
        return self._params._switches.training

    @auto_update.setter
    def auto_update(self, flag: bool) -> None:
        self.params._switches.training = bool(flag)

    def set_models(self, **attributes: object) -> None:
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
                for layer in tree.nearest_with_own(self, Model.truncate):
                    layer.truncate()
            finally:
                switches.truncating = False

    def detach_graph(self) -> None:
        """Forget the history of every parameter in the tree."""
        for node in weights.parameters(self).values():
            node.detach_graph()

    # ---- Files ----

    def save(self, filename: FilePath, *, only: Names = None, skip: Names = None) -> Report | None:
        """Write the tree's Variables and ``SERIALIZED`` attributes, in ReNom's HDF5 layout.

        The architecture is not stored. A kill or a full disk leaves the old file whole.

        Args:
            filename: The file to write.
            only: Save only the layers and parameters with this dotted name, or with one of these.
                ``*`` stands for any text.
            skip: Leave out those with these names.

        Returns:
            With ``only`` or ``skip``, a report of the names that were ``used`` and ``skipped``.

        Example:
            >>> import tempfile
            >>> model = rm.Dense(2)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     rm.Dense(2, input_size=(3,)).save(f"{folder}/dense.h5")
            ...     model.load(f"{folder}/dense.h5")
            >>> model.params.w.shape
            (3, 2)
        """
        part = Part(self, only, skip)
        saving.write(filename, saving.Layout(self), part)
        return part.result()

    def load(
        self, filename: FilePath, *, only: Names = None, skip: Names = None, strict: bool = True
    ) -> Report | None:
        """Read what `save`, `save_checkpoint` or ReNom wrote. The model need not be built.

        Values are copied into the Variables that exist, so optimizers and captured steps stay
        attached. All is checked before anything changes, and no code from the file is run.

        Args:
            filename: The file to read.
            only: Load only the layers and parameters with these names, as for `save`.
            skip: Leave those with these names as they are.
            strict: False loads what fits, instead of refusing a file that does not.

        Returns:
            With any of these three, a report that lists the names that were ``used``, ``skipped``,
            ``missing`` from the file, ``unexpected`` in it, or ``mismatched`` in shape.

        Raises:
            ValueError: The file is damaged, foreign or newer, or does not fit this model.
        """
        part = Part(self, only, skip, strict)
        with loading.reporting("load", filename):
            loading.Loading(self, hdf5.read(filename, ("values", "types")), part).commit()
        return part.result()

    # ---- Types, replicas and devices ----

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        of_mixin = getattr(super(), "__deepcopy__", None)
        return of_mixin(memo) if of_mixin else copies.deep_copy(self, memo)

    def astype(self, dtype: DTypeLike) -> Self:
        """Keep the tree's weights in another float type from now on, and return the model.

        Each is replaced by a new Variable, so call this after the weights are built and before
        training. In 16 bits, train with an optimizer's ``stochastic_rounding=True``.

        Args:
            dtype: ``"bfloat16"``, ``"float16"``, ``"float32"`` or ``"float64"``.

        Example:
            >>> rm.Dense(2, input_size=(3,)).astype("float16").params.w.dtype
            dtype('float16')
        """
        target, found = weights.float_type("astype", dtype), weights.slots(self, afresh=True)
        if not found:
            raise ValueError("astype: the model has no weights yet; call it on a batch first")
        weights.cast(found, target)
        for model in tree.models(self):
            model._cast_statistics(target)
        return self

    def copy_params(self, src: "Model") -> None:
        """Copy all that `save` would store of another model, so that this one behaves like it.

        That includes running statistics and ``_auto_update`` flags. Missing parameters are
        created, and tied where the source's are. What is frozen here stays so.
        """
        weights.copy_into("copy_params", self, src)
        self.params._is_loaded = True
        lazy = any(hasattr(layer, "weight_initiallize") for layer in tree.models(src))
        if lazy and not weights.slots(src):
            warn(
                "copy_params: the source has no weights yet, so each model will draw its own; "
                "call the source on a batch first, or give its layers input_size"
            )

    def join_grads(self, grads: Grads, others: Iterable[tuple["Model", Grads]]) -> None:
        """Add to ``grads`` the gradients of replicas, given as ``(replica, its Grads)``."""
        for replica, theirs in others:
            pairs = weights.counterparts("join_grads", self, replica)
            for slot, node in {id(slot.node): (slot, node) for slot, node in pairs}.values():
                gradient = theirs.get(slot.node, None)
                if gradient is None:
                    continue
                if node is None:
                    raise ValueError(f"join_grads: this model has no {slot.name}; call it first")
                grads.add(node, gradient)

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
