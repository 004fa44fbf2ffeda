"""Deep copies of models that hold functions, which Python would share with the source."""

import copy
import copyreg
import functools
import gc
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from ...core import Variable, complain
from . import hidden, tree, weights

_HOLDERS = FunctionType, MethodType, functools.partial, list, tuple, dict


def _leads_to_weights(value: object, test: Callable[[int], bool] = bool, depth: int = 4) -> bool:
    """Whether it is a layer or a Variable whose id passes the test, or closes over one."""
    if isinstance(value, tree.Branch | Variable):
        return test(id(value))
    inside = hidden.contents(value) if depth and isinstance(value, _HOLDERS) else ()
    return any(_leads_to_weights(each, test, depth - 1) for each in inside)


def _unbound(function: FunctionType) -> FunctionType:
    """The function with cells of its own for the layers and weights that it closes over."""
    cells = [
        CellType(cell.cell_contents) if _leads_to_weights(gc.get_referents(cell)) else cell
        for cell in function.__closure__ or ()
    ]
    twin = FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
    vars(twin).update(vars(function))
    return twin


def _swapped(value: Any, memo: dict[Any, Any]) -> Any:
    """A function's twin, also inside tuples. ``deepcopy`` need not look either up in its memo."""
    if type(value) is tuple and _leads_to_weights(value):
        return tuple(_swapped(item, memo) for item in value)
    return memo.get(id(value), value) if isinstance(value, FunctionType) else value


def _swap_inside(holder: Any, memo: dict[Any, Any]) -> None:
    if isinstance(holder, functools.partial):
        holder.__setstate__(_swapped(holder.__reduce__()[2], memo))  # type: ignore[attr-defined]
    items = holder if isinstance(holder, list | dict) else getattr(holder, "__dict__", {})
    for key, item in list(enumerate(items) if isinstance(items, list) else items.items()):
        if (new := _swapped(item, memo)) is not item:
            items[key] = new


def _rebind(twin: FunctionType, function: FunctionType, memo: dict[Any, Any]) -> None:
    def copied(value: Any) -> Any:
        is_copied = _leads_to_weights(value, memo.__contains__)
        return _swapped(copy.deepcopy(value, memo), memo) if is_copied else value

    for cell, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        if cell is not old:
            cell.cell_contents = copied(old.cell_contents)
    twin.__defaults__ = tuple(map(copied, function.__defaults__ or ()))
    twin.__kwdefaults__ = {k: copied(v) for k, v in (function.__kwdefaults__ or {}).items()}


def _as_python_would(model: Any, memo: dict[Any, Any]) -> Any:
    reduce = copyreg.dispatch_table.get(type(model), lambda model: model.__reduce_ex__(4))
    return copy._reconstruct(model, memo, *reduce(model))  # type: ignore[attr-defined]


def _check_apart(result: Any, source: Any) -> None:
    nodes = [slot.node for slot in weights.slots(source)]
    layers = [x for x in tree.models(source) if x.params or hasattr(x, "weight_initiallize")]
    theirs = set(map(id, [source, *layers, *nodes]))
    for name, value in hidden.reached(result):
        held = tree.members_of(value) if isinstance(value, tree.Branch) else []
        if id(value) in theirs or any(id(x) in theirs and x is not source for _, x in held):
            complain(
                f"deepcopy: the copy's {name} still reaches a {type(value).__name__} of the "
                "source; let the copied model hold it, and use it through that model's self"
            )


def deep_copy(model: Any, memo: dict[Any, Any]) -> Any:
    """A copy whose closures use its own layers and weights, as ``lambda x: x + self.f(x)`` must."""
    if memo.setdefault(deep_copy, model) is not model:  # The outermost model sees to them all.
        return _as_python_would(model, memo)
    near = [value for _, value in hidden.reached(model) if id(value) not in memo]
    closures = [f for f in near if isinstance(f, FunctionType) and _leads_to_weights(f)]
    memo |= {id(function): _unbound(function) for function in closures}
    earlier = len(memo)
    result = _as_python_would(model, memo)
    closures += memo.get(_rebind, [])  # Those of earlier models may lead to this one.
    for function in closures:
        _rebind(memo[id(function)], function, memo)
    for key, made in list(memo.items())[earlier:] if closures else ():
        if key not in (id(memo), _rebind):  # Those two hold originals.
            _swap_inside(made, memo)
    memo[_rebind] = [f for f in closures if _leads_to_weights(f, lambda key: key not in memo)]
    del memo[deep_copy]
    _check_apart(result, model)
    return result
