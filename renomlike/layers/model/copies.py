"""Deep copies of models that hold functions, which Python would share with the source."""

import copy
import gc
from types import CellType, FunctionType
from typing import Any

from ...base import trees
from ...core import Variable, complain
from . import hidden, tree, weights


def _leads_to_weights(values: object) -> bool:
    owners = [getattr(value, "__self__", value) for value in trees.leaves(values)]
    return any(isinstance(owner, tree.Branch | Variable) for owner in owners)


def _unbound(function: FunctionType) -> FunctionType:
    """The function with cells of its own for the layers and weights that it closes over."""
    cells = [
        CellType(cell.cell_contents) if _leads_to_weights(gc.get_referents(cell)) else cell
        for cell in function.__closure__ or ()
    ]
    parts = function.__code__, function.__globals__, function.__name__, function.__defaults__
    twin = FunctionType(*parts, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _rebind(twin: FunctionType, function: FunctionType, memo: dict[Any, Any]) -> None:
    def copied(value: Any) -> Any:
        owners = [getattr(each, "__self__", each) for each in trees.leaves(value)]
        is_copied = _leads_to_weights(value) and any(id(owner) in memo for owner in owners)
        return copy.deepcopy(value, memo) if is_copied else value

    for cell, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        if cell is not old:
            cell.cell_contents = copied(cell.cell_contents)
    twin.__defaults__ = tuple(map(copied, function.__defaults__ or ()))


def deep_copy(model: Any, memo: dict[Any, Any]) -> Any:
    """A copy whose closures use its own layers and weights, as ``lambda x: x + self.f(x)`` must."""
    if memo.setdefault(deep_copy, model) is not model:  # The outermost model sees to them all.
        return copy._reconstruct(model, memo, *model.__reduce_ex__(4))  # type: ignore[attr-defined]
    closures = [
        value
        for _, value in hidden.reached(model)
        if isinstance(value, FunctionType) and id(value) not in memo
        if _leads_to_weights([*gc.get_referents(*value.__closure__ or ()), value.__defaults__])
    ]
    memo |= {id(function): _unbound(function) for function in closures}
    result = copy._reconstruct(model, memo, *model.__reduce_ex__(4))  # type: ignore[attr-defined]
    for function in closures:
        _rebind(memo[id(function)], function, memo)
    del memo[deep_copy]
    theirs = {*map(id, tree.models(model)), *(id(slot.node) for slot in weights.slots(model))}
    for name, value in hidden.find(result):
        if id(value) in theirs:
            complain(
                f"deepcopy: the copy's {name} still reaches a {type(value).__name__} of the "
                "source; let the model hold it, and use it through self or a bound method"
            )
    return result
