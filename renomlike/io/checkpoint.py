"""Saving a run so that it can be resumed exactly."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import Node, Variable
from ..cuda import random, runtime
from ..layers.model import Model, loading, saving
from ..layers.model.parts import Part
from ..optimizers import real_parts
from . import hdf5, optimizer_state, packing
from .atomic import FilePath
from .hdf5 import BadFile, Tree
from .optimizer_state import Commit

_MALFORMED = AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError
_TWISTER_WORDS = 624


def _optimizers(action: str, model: Model, optimizer: Any) -> list[Any]:
    if not isinstance(model, Model):
        raise TypeError(
            f"{action}: model must be an rm.Model, not {type(model).__name__}; to save several, "
            "keep them as attributes of one"
        )
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [] if optimizer is None else list(given)
    for each in optimizers:
        optimizer_state.unwrap(action, each)
    return optimizers


def _for_optimizers(nodes: dict[str, Node]) -> dict[str, Node]:
    return {name: real_parts.stand_in(node) for name, node in nodes.items()}


def freezing(model: Model) -> dict[str, bool]:
    """Whether each layer and each Variable is frozen, by its name in a file."""
    layout = saving.Layout(model)
    nodes = layout.named_nodes().items()
    layers = {group: layer.params._frozen for group, layer in layout.models.items()}
    return layers | {name: node._constant for name, node in nodes if isinstance(node, Variable)}


def _frozen(model: Model) -> list[str]:
    return [name for name, is_frozen in freezing(model).items() if is_frozen]


def freeze_only(model: Model, names: set[str]) -> None:
    """Freeze these names of `freezing`, and nothing else."""
    layout = saving.Layout(model)
    if names != set(_frozen(model)):
        for group, layer in layout.models.items():
            layer.params._frozen = group in names
        for name, node in layout.named_nodes().items():
            node._constant = name in names if isinstance(node, Variable) else node._constant
        runtime.invalidate_graphs()


def save_checkpoint(path: FilePath, model: Model, optimizer: Any = None, **extra: object) -> None:
    """Save all that is needed to resume training: what `Model.save` stores, and more.

    It adds the optimizer's state and settings, the schedule's position, the loss scale, what is
    frozen, and the random state of NumPy and of the GPU. A kill or a full disk
    leaves the old file whole.

    Args:
        path: The file to write.
        model: The model.
        optimizer: An optimizer, the `LossScaler` round one, a list of these, or None.
        **extra: Values for `load_checkpoint` to return: None, numbers, text, bytes, arrays of
            numbers, and lists, tuples and dicts of these.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rm.save_checkpoint(f"{folder}/run.h5", rm.Dense(2, (3,)), rm.Adam(), epoch=7)
        ...     rm.load_checkpoint(f"{folder}/run.h5", rm.Dense(2), rm.Adam())
        {'epoch': 7}
    """
    optimizers = _optimizers("save_checkpoint", model, optimizer)
    layout = saving.Layout(model)
    names = {
        id(node): name for name, node in reversed(_for_optimizers(layout.named_nodes()).items())
    }
    packer = packing.Packer(names)
    parts = {
        "optimizers": [optimizer_state.describe(each, names) for each in optimizers],
        "numpy_random": np.random.get_state(legacy=False),
        "device_random": random.host_state(),
        "frozen": _frozen(model),
        "extra": extra,
    }
    state = json.dumps({name: packer.pack(value, name) for name, value in parts.items()})
    saving.write(
        path, layout, Part(model), {"checkpoint": {"state": state, "arrays": packer.arrays}}
    )


def load_checkpoint(path: FilePath, model: Model, optimizer: Any = None) -> dict[str, Any]:
    """Restore what `save_checkpoint` saved, and return its ``extra``.

    The model need not be built, nor be on the device that it was saved from. All is checked
    before anything changes, and no code from the file is run.

    Args:
        path: The file to read.
        model: A model of the same architecture.
        optimizer: One of the same class, with its groups, schedule and `LossScaler` if it had
            any. It takes the saved settings, such as the learning rate. None leaves it out,
            and also keeps the model's own freezing.

    Raises:
        ValueError: The file is truncated, foreign or newer, or does not fit.

    Example:
        >>> import tempfile
        >>> opt = rm.Sgd(lr=1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rm.save_checkpoint(f"{folder}/run.h5", rm.Dense(2, (3,)), rm.Sgd(lr=0.5))
        ...     extra = rm.load_checkpoint(f"{folder}/run.h5", rm.Dense(2), opt)
        >>> opt.lr
        0.5
    """
    return restore(path, model, optimizer)


def restore(
    path: FilePath,
    model: Model,
    optimizer: Any,
    check: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """`load_checkpoint`, but ``check(extra)`` may raise `BadFile` before anything changes."""
    optimizers = _optimizers("load_checkpoint", model, optimizer)
    with loading.reporting("load_checkpoint", path):
        tree = hdf5.read(path, ("values", "types", "checkpoint"))
        weights = loading.Loading(model, tree, exact=True)
        if "checkpoint" not in tree:
            raise BadFile("it holds only a model's values; read it with model.load()")
        try:
            commits, extra = _prepare(tree["checkpoint"], model, weights.nodes, optimizers)
        except _MALFORMED as error:
            raise BadFile(f"its training state is damaged ({error!r})") from None
        if check is not None:
            check(extra)
        weights.commit()
    for commit in commits:
        commit()
    return extra


def _prepare(
    group: Tree, model: Model, nodes: dict[str, Node], optimizers: list[Any]
) -> tuple[list[Commit], dict[str, Any]]:
    packed, nodes = json.loads(group["state"]).items(), _for_optimizers(nodes)
    parts = {name: packing.unpack(value, group["arrays"], nodes) for name, value in packed}
    numpy_state, device_state = parts["numpy_random"], parts["device_random"]
    _check_random(numpy_state, device_state)
    commits: list[Commit] = [
        lambda: np.random.set_state(numpy_state),
        lambda: random.set_host_state(device_state),
    ]
    if optimizers and len(optimizers) != len(parts["optimizers"]):
        raise BadFile(
            f"it holds {len(parts['optimizers'])} optimizers but {len(optimizers)} were given; "
            "pass those that were saved, or None"
        )
    for each, saved in zip(optimizers, parts["optimizers"], strict=False):
        commits += optimizer_state.prepare(each, saved, nodes)
    if "frozen" in parts and len(optimizers) == len(parts["optimizers"]):
        commits.append(functools.partial(freeze_only, model, set(parts["frozen"])))
    return commits, dict(parts["extra"])


def _check_random(numpy_state: Any, device_state: Any) -> None:
    generator = type(np.random.get_bit_generator())  # type: ignore[attr-defined]
    if numpy_state["bit_generator"] != generator.__name__:
        raise BadFile(
            f"it was saved with NumPy's {numpy_state['bit_generator']} as the global generator, "
            f"not {generator.__name__}; call np.random.set_bit_generator first"
        )
    # Before 2.5 NumPy takes these positions on trust, and would read outside its arrays.
    positions = numpy_state["state"].get("pos", 0), numpy_state.get("buffer_pos", 0)
    if not (0 <= positions[0] <= _TWISTER_WORDS and positions[1] >= 0):
        raise BadFile("its random state is damaged")
    np.random.RandomState(generator(0)).set_state(numpy_state)
    if device_state.dtype != np.uint64 or device_state.shape not in ((0,), (2,)):
        raise BadFile("its random state for the GPU is damaged")
