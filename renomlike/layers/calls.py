"""What happens round a model's ``forward``: hooks, and the check for layers that it lacks."""

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from ..base import trees
from ..core import Node, complain, modes
from ..core.interception import intercepted
from ..cuda import runtime, switch
from . import tree
from .switches import take_in_new_members
from .tree import Branch

if TYPE_CHECKING:
    from .model import Model

Arguments = tuple[Any, ...]
_HOLD_IT = "keep it in an attribute, list or dict of the model, or freeze() it"


class _Outermost(threading.local):
    """The call of a model that this thread is in, and the ids of the layers known to be inside."""

    call: "tuple[Model, Arguments, dict[str, Any]] | None" = None
    ids: frozenset[int] = frozenset()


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


def call(model: "Model", args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Call a model from outside any other."""
    mode, params = modes.current, model._params
    outermost.ids = frozenset() if params._survey is None else params._survey.ids
    outermost.call = model, args, kwargs
    in_model, mode.in_model = mode.in_model, True
    try:
        result = _run(model, args, kwargs)
    finally:
        mode.in_model, outermost.call, outermost.ids = in_model, None, frozenset()
    if params._switches.prevented:  # It may have made a Variable.
        take_in_new_members()
    # What users hand to other libraries must be real in host memory.
    return _real(result) if runtime.active and not in_model else result


def call_inside(layer: "Model", args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Call a layer from inside a model, when that takes more than its ``forward``."""
    assert outermost.call is not None
    root, *given = outermost.call
    if id(layer) in outermost.ids or layer is root or _is_found(layer, root):
        return _run(layer, args, kwargs)
    result = _run(layer, args, kwargs)
    _note_stranger(layer, root, given)
    return result


def _run(model: "Model", args: Arguments, kwargs: dict[str, Any]) -> Any:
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


def _on_own_device(model: "Model", args: Arguments, kwargs: dict[str, Any]) -> Any:
    if model._device_id is None:
        return model.forward(*args, **kwargs)
    with switch.use_device(model._device_id):
        return model.forward(*args, **kwargs)


def _real(result: Any) -> Any:
    if runtime.local.watch is not None:
        return result
    return trees.map_leaves(lambda n: n if n._tracked else n._real_on_host(), result, Node)


def _is_found(layer: "Model", root: "Model") -> bool:
    """Whether a new search of the model finds the layer, which it may have gained since."""
    if id(layer) in (root.params._strangers or ()):
        return False
    if id(layer) not in tree.survey(root).ids:
        if not layer._own_parameters():
            return False
        tree.survey(root, afresh=True)
    take_in_new_members()
    outermost.ids = tree.survey(root).ids
    return id(layer) in outermost.ids


def _note_stranger(layer: "Model", root: "Model", given: object) -> None:
    """Complain of a layer that has run inside a model but is not trained or saved with it."""
    params = root.params
    if not layer._own_parameters():
        return
    params._strangers = params._strangers or weakref.WeakValueDictionary()
    params._strangers[id(layer)] = layer
    passed = any(layer is each for m in trees.leaves(given, Branch) for each in tree.models(m))
    if passed or layer.auto_update or not (modes.current.recording and _trains(layer)):
        return
    if params._switches.training:
        complain(
            f"{type(root).__name__} ran a {type(layer).__name__} that it does not hold, and so "
            f"does not train, save or copy; {_HOLD_IT}"
        )


def _trains(layer: "Model") -> bool:
    nodes = layer._own_parameters().values()
    return any(node._auto_update and not node.prevent_update for node in nodes)
