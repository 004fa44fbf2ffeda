"""What happens round a model's ``forward``: hooks, and the check for layers that it lacks."""

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from ...base import trees
from ...base.scopes import without_collection
from ...base.warnings import warn
from ...core import Node, complain, modes
from ...core.interception import intercepted
from ...core.record import clock
from ...cuda import runtime, switch
from . import hidden, tree, weights
from .params import Switches
from .switches import being_trained, switch_back, switch_on, take_in_new_members
from .tree import Branch

if TYPE_CHECKING:
    from . import Model

Arguments = tuple[Any, ...]


class _Newcomers:
    """Layers that were made during a model's call, and count as its own until the call ends.

    One search then confirms them all. A search for each would take quadratic time.
    """

    def __init__(self) -> None:
        self.layers: dict[int, Model] = {}
        self.trained: list[Switches] = []

    def add(self, layer: "Model", training: bool) -> None:
        layers = {id(each): each for each in tree.models(layer)}
        self.layers |= layers
        if training:
            switches = [each._params._switches for each in layers.values()]
            self.trained += switch_on(switches, "training")

    def confirm(self, root: "Model", given: object) -> None:
        held = tree.survey(root).ids
        for key, layer in self.layers.items():
            if key not in held and layer._own_parameters() and not _is_found(layer, root):
                _note_stranger(layer, root, given)


class _Outermost(threading.local):
    """The call of a model that this thread is in, and the ids of the layers known to be inside."""

    call: "tuple[Model, Arguments, dict[str, Any]] | None" = None
    ids: frozenset[int] = frozenset()
    start = 0
    newcomers: "_Newcomers | None" = None


outermost = _Outermost()


class Hook:
    """What `Model.add_hook` returns. The hook lasts until `remove`, or the end of a ``with``."""

    def __init__(self, model: Branch, function: Callable[..., object]) -> None:
        if not callable(function):
            raise TypeError(f"add_hook: needs a function of the output, not {function!r}")
        self._params, self._function = model.params, function
        self._params._hooks += (self,)
        runtime.invalidate_graphs()

    def __call__(self, output: Any) -> None:
        runtime.refuse_in_capture("runs a layer's hook")
        self._function(output)

    def remove(self) -> None:
        """Stop calling the function."""
        self._params._hooks = tuple(hook for hook in self._params._hooks if hook is not self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def infers(layer: "Model") -> bool:
    """A layer's ``inference``. One that its model's setting has never reached is reported."""
    missed = not layer.inference and "inference" not in vars(layer)
    if missed and outermost.call and outermost.call[0].inference is True:
        warn(
            f"{type(layer).__name__} acts as in training, though the model that calls it has "
            "inference set; keep it in an attribute, then call set_models(inference=True)"
        )
    return layer.inference


def call(model: "Model", args: Arguments, kwargs: dict[str, object]) -> Any:
    """Call a model from outside any other."""
    mode, params = modes.current, model._params
    outermost.ids = frozenset() if params._survey is None else params._survey.ids
    outermost.call, outermost.start = (model, args, kwargs), next(clock)
    in_model, mode.in_model = mode.in_model, True
    try:
        if params._switches.training:
            result = without_collection(_run, model, args, kwargs)
        else:
            result = _run(model, args, kwargs)
    finally:
        newcomers, outermost.newcomers = outermost.newcomers, None
        mode.in_model, outermost.call, outermost.ids = in_model, None, frozenset()
        if newcomers is not None:
            switch_back(newcomers.trained, "training")
            take_in_new_members()
    if newcomers is not None:
        newcomers.confirm(model, (args, kwargs))
    if params._switches.prevented:  # It may have made a Variable.
        take_in_new_members()
    if being_trained and not params._switches.training:
        _look_for_holder(model)
    # What users hand to other libraries must be real in host memory.
    return _real(result) if runtime.active and not in_model else result


def call_inside(layer: "Model", args: Arguments, kwargs: dict[str, object]) -> Any:
    """Call a layer from inside a model, when that takes more than its ``forward``."""
    assert outermost.call is not None
    root, *given = outermost.call
    known = id(layer) in outermost.ids or layer is root
    if known or _is_newcomer(layer, root, given) or _is_found(layer, root):
        return _run(layer, args, kwargs)
    result = _run(layer, args, kwargs)
    _note_stranger(layer, root, given)
    return result


def _run(model: "Model", args: Arguments, kwargs: dict[str, object]) -> Any:
    params, mode = model._params, modes.current
    if params._lost:
        params._complain_of_lost()
    if mode.interceptors or model._device_id is not None:
        result = intercepted("model", lambda: _on_own_device(model, args, kwargs), model, args)
    else:
        result = model.forward(*args, **kwargs)
    if params._hooks and not mode.recomputing:
        for hook in params._hooks:
            hook(_real(result))
    return result


def _on_own_device(model: "Model", args: Arguments, kwargs: dict[str, object]) -> Any:
    if model._device_id is None:
        return model.forward(*args, **kwargs)
    with switch.use_device(model._device_id):
        return model.forward(*args, **kwargs)


def _real(result: object) -> Any:
    if runtime.local.watch is not None:
        return result
    return trees.map_leaves(lambda n: n if n._tracked else n._real_on_host(), result, Node)


def _is_newcomer(layer: "Model", root: "Model", given: object) -> bool:
    """Whether all of a layer's weights were made during this call. If so, it is noted."""
    if outermost.newcomers is not None and id(layer) in outermost.newcomers.layers:
        return True
    training = root._params._switches.training and modes.current.recording
    if (being_trained and not training) or _is_among(layer, given):
        return False
    if any(node._born < outermost.start for node in weights.parameters(layer).values()):
        return False
    outermost.newcomers = outermost.newcomers or _Newcomers()
    outermost.newcomers.add(layer, training)
    return True


def _is_among(layer: "Model", given: object) -> bool:
    return any(layer is each for m in trees.leaves(given, Branch) for each in tree.models(m))


def _is_found(layer: "Model", root: "Model") -> bool:
    """Whether a new search of the model finds the layer, which it may have gained since."""
    if id(layer) in (root.params._strangers or ()):
        return False
    if id(layer) not in tree.survey(root).ids:
        if not layer._own_parameters():
            return False
        tree.survey(root, afresh=True)
    take_in_new_members()
    held = tree.survey(root).ids
    if outermost.call is not None:
        outermost.ids = held
    return id(layer) in held


def _note_stranger(layer: "Model", root: "Model", given: object) -> None:
    """Complain of a layer that has run inside a model but is not trained or saved with it."""
    params = root.params
    if not layer._own_parameters():
        return
    params._strangers = params._strangers or weakref.WeakValueDictionary()
    params._strangers[id(layer)] = layer
    if params._switches.training and not _is_among(layer, given):
        _complain_of(layer, layer._own_parameters(), root)


def _look_for_holder(layer: "Model") -> None:
    """A method other than ``forward`` may call a layer that its model keeps in a plain object."""
    for root in list(being_trained):
        verdicts = root._params._hides = root._params._hides or weakref.WeakKeyDictionary()
        if (key := layer._params._switches) not in verdicts:
            idle = not all(node.auto_update for node in weights.parameters(layer).values())
            verdicts[key] = idle and any(layer is each for _, each in hidden.find(root))
        if verdicts[key]:
            _complain_of(layer, weights.parameters(layer), root)


def _complain_of(layer: "Model", nodes: dict[str, Node], root: Branch) -> None:
    trained = any(map(hidden.trains, nodes.values()))
    if trained and modes.current.recording and not layer.auto_update:
        complain(
            f"{type(root).__name__} ran a {type(layer).__name__} that it does not hold, and so "
            f"does not train, save or copy; {hidden.HOLD_IT}"
        )
