"""The one definition of what a model consists of, and the changes that treat all of it alike.

A model's *slots* are the items of ``params``, and the Variables in attributes, lists, tuples and
dicts, throughout its tree. Its *parameters* are the Nodes in them, except for Variables outside
``params`` that are never updated. Those and the ``SERIALIZED`` attributes are its other state.
"""

import contextlib
import copy
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...base.dtypes import bfloat16, complex_of
from ...core import Node, Variable, complain
from ...cuda import runtime
from . import tree, undo
from .parts import Part
from .switches import is_unrecorded_result
from .tree import Keys, Members, Path, dotted, item_at

if TYPE_CHECKING:
    from . import Model

LOOSE = "__variable__."
"""What tells a Variable in an attribute from an item of ``params`` with the same name."""


class Slot(NamedTuple):
    """A place in a model that holds a Node. A tied Node is in several."""

    path: Path
    model: "Model"
    keys: Keys
    in_params: bool
    node: Node
    lent: bool = False

    @property
    def own_name(self) -> str:
        name = dotted(self.keys)
        return LOOSE + name if not self.in_params and name in self.model.params else name

    @property
    def name(self) -> str:
        return ".".join((*self.path[1:], self.own_name))

    @property
    def is_parameter(self) -> bool:
        return self.in_params or self.lent or self.node._auto_update

    def put(self, node: Node) -> None:
        if self.in_params:
            self.model.params[self.keys[0]] = node  # type: ignore[index]
        else:
            _put(vars(self.model), self.keys, node)
            runtime.invalidate_graphs()


class _Loans(threading.local):
    """The slots in which other Nodes stand in for the weights at present, the innermost last."""

    slots: tuple[Slot, ...] = ()


loans = _Loans()


def _put(container: Any, keys: Keys, node: Node) -> Any:
    """Store a node in nested containers: in place, but for tuples, which are made anew."""
    key, *rest = keys
    item = _put(container[key], tuple(rest), node) if rest else node
    if isinstance(container, tuple):
        items = [item if position == key else old for position, old in enumerate(container)]
        return getattr(container, "_make", type(container))(items)
    container[key] = item
    return container


def _slots_of(path: Path, model: "Model", members: Members) -> list[Slot]:
    found = [Slot(path, model, (name,), True, node) for name, node in model.params.items()]
    loose: dict[Keys, tuple[Node, bool]]
    loose = {keys: (member, False) for keys, member in members if isinstance(member, Variable)}
    for slot in loans.slots:  # What stands in for a Variable is none, so no search finds it.
        if slot.model is model and not slot.in_params:
            loose[slot.keys] = slot.node, True
    return found + [Slot(path, model, keys, False, *held) for keys, held in loose.items()]


def own_slots(model: "Model") -> list[Slot]:
    """The model's slots, without those of its children."""
    return _slots_of(("root",), model, tree.members_of(model))


def slots(root: "Model", afresh: bool = False) -> list[Slot]:
    """Every slot in the tree. ``afresh`` is for what must miss nothing, however long it takes."""
    return [slot for entry in tree.entries(root, afresh) for slot in _slots_of(*entry)]


def without_aliases(found: Sequence[Slot]) -> list[Slot]:
    """The slots, but for attributes that are only another name for an item of ``params``."""
    owned = {id(slot.node) for slot in found if slot.in_params}
    return [slot for slot in found if slot.in_params or id(slot.node) not in owned]


def _by_name(found: Sequence[Slot]) -> dict[str, Node]:
    first: dict[int, Slot] = {}
    for slot in without_aliases(found):
        if slot.is_parameter:
            first.setdefault(id(slot.node), slot)
    return {slot.name: slot.node for slot in first.values()}


def parameters(root: "Model") -> dict[str, Node]:
    return _by_name(slots(root))


def own_parameters(model: "Model") -> dict[str, Node]:
    return _by_name(own_slots(model))


def own_among(models: Sequence["Model"], reached: set[int]) -> tuple[set[int], bool]:
    """For `Grads.update`: the ids of the models' own parameters, and whether any has a gradient."""
    own = {id(node) for model in models for node in model.params.values()}
    if reached and reached <= own:
        return own, True
    own.update(id(node) for model in models for node in own_parameters(model).values())
    within = [reached.intersection(map(id, model.parameters().values())) for model in models]
    if any(found and own.isdisjoint(found) for found in within):
        complain(
            "update: models= takes a model's own params and not its children's, so one that it "
            "names does not move; pass models=model.iter_models()"
        )
    return own, any(within)


def statistics(root: "Model") -> dict[str, Variable]:
    """The running statistics that exist so far, by dotted name. Forward passes change them."""
    return {
        ".".join((*path[1:], name)): variable
        for path, model in root._walk()
        for name, variable in model._running_statistics().items()
    }


def set_frozen(action: str, root: "Model", patterns: Sequence[str], frozen: bool) -> None:
    found = slots(root, afresh=True)
    layers = {".".join(path[1:]): model for path, model in root._walk()}
    part = Part(root, patterns or None)
    part.check(action, [*(slot.name for slot in found), *layers])
    for name, model in layers.items():
        if part.takes(name) and model.params._frozen != frozen:
            model.params._frozen = frozen
            runtime.invalidate_graphs()
    for name, node in ((slot.name, slot.node) for slot in found):
        if isinstance(node, Variable) and part.takes(name) and node._constant != frozen:
            node._constant = frozen
            runtime.invalidate_graphs()


def replace(found: Iterable[Slot], new: Mapping[int, Node]) -> None:
    """Put other Nodes in the place of those with these ids, as frozen or not as they are."""
    for slot in found:
        if (node := new.get(id(slot.node))) is not None:
            constant, node._switches = node._constant, slot.node._switches
            slot.put(node)
            node._constant = constant


def standing_in(root: "Model", nodes: Mapping[str, Node]) -> AbstractContextManager[None]:
    """Run the model with other Nodes for the `parameters` of these names, tied as they are."""
    found = slots(root)
    named = _by_name(found)
    new = {id(named[name]): node for name, node in nodes.items()}
    return lending(
        [
            slot._replace(node=new[id(slot.node)], lent=True)
            for slot in found
            if id(slot.node) in new
        ]
    )


@contextlib.contextmanager
def lending(stand_ins: Sequence[Slot]) -> Iterator[None]:
    """Put each slot's Node in its place. The model does not own it, so its modes do not apply."""

    def lend(slot: Slot, node: Node) -> None:
        if slot.in_params:
            dict.__setitem__(slot.model.params, slot.own_name, node)
        else:
            _put(vars(slot.model), slot.keys, node)

    with contextlib.ExitStack() as restore:
        restore.callback(setattr, loans, "slots", loans.slots)
        loans.slots = (*loans.slots, *stand_ins)
        for slot in stand_ins:
            holder = slot.model.params if slot.in_params else vars(slot.model)
            restore.callback(lend, slot, item_at(holder, slot.keys))
            lend(slot, slot.node)
        yield


def twin(node: Node, values: np.ndarray) -> Node:
    """A node of the same kind and settings that takes over these values."""
    if isinstance(node, Variable):
        result: Node = type(node)._adopt(values)
        vars(result).update(node._settings())
    else:
        result = Node._adopt(values)
        result._auto_update, result.weight_decay = node._auto_update, node.weight_decay
        result._constant = node._constant
    return result


def float_type(action: str, dtype: DTypeLike) -> np.dtype:
    name = str(getattr(dtype, "__name__", dtype))
    if name not in ("bfloat16", "float16", "float32", "float64"):
        raise ValueError(
            f"{action}: dtype must be bfloat16, float16, float32 or float64, not {dtype!r}"
        )
    return bfloat16() if name == "bfloat16" else np.dtype(name)


def cast(found: list[Slot], dtype: np.dtype) -> None:
    """Replace the Nodes in these slots one by one. It empties the list, to let go of each."""
    places: dict[int, list[Slot]] = {}
    while found:
        places.setdefault(id(found[-1].node), []).append(found.pop())
    while places:
        key, tied = places.popitem()
        node = tied[0].node
        target = complex_of(dtype) if node.dtype.kind == "c" else dtype
        if node.dtype != target:
            made = twin(node, node._host_value().astype(target))
            # Another model that shares the weight may have been cast first.
            if not _are_equal(made, node._successor):
                node._successor = made
            replace(tied, {key: node._successor})


def _are_equal(a: Node, b: Node | None) -> bool:
    alike = b is not None and a.dtype == b.dtype
    return alike and np.array_equal(a._host_value(), b._host_value(), True)  # type: ignore[union-attr]


def latest(node: Node) -> Node:
    """What `cast` has put in this Node's place, or the Node itself."""
    return node if node._successor is None else latest(node._successor)


def paired(action: str, ours: "Model", theirs: "Model") -> dict[Path, "Model"]:
    """Our models by path, once it is sure that there is one for each of theirs."""
    if not hasattr(theirs, "_walk"):
        raise TypeError(f"{action}: needs a Model, not {type(theirs).__name__}")
    models = dict(ours._walk())
    for path, _ in theirs._walk():
        if path not in models:
            raise _other_architecture(
                action,
                f"{type(theirs).__name__} has {'.'.join(path)} but this {type(ours).__name__} "
                "does not",
            )
    return models


def _other_architecture(action: str, detail: str) -> ValueError:
    return ValueError(f"{action}: {detail}; both must have the same architecture")


def counterparts(action: str, ours: "Model", theirs: "Model") -> list[tuple[Slot, Node | None]]:
    """For each of their slots the same place in our model, holding their Node; and our Node."""
    models = paired(action, ours, theirs)
    held = {(slot.path, slot.keys, slot.in_params): slot.node for slot in slots(ours)}
    return [
        (Slot(path, models[path], keys, in_params, node), held.get((path, keys, in_params)))
        for path, _, keys, in_params, node, _ in slots(theirs)
    ]


def copy_into(
    action: str, ours: "Model", theirs: "Model", but_parameters: bool = False
) -> list[tuple[Variable, Node]]:
    """`Model.copy_params`. With ``but_parameters``, it returns ours and theirs instead."""
    sources: dict[int, tuple[Node, Slot]] = {}  # By the id of our node: it, and their slot.
    missing = []
    for slot, node in counterparts(action, ours, theirs):
        # An attribute may hold a recurrent state, which has the size of the last batch.
        attribute = not slot.in_params and len(slot.keys) == 1
        result = slot.in_params and slot.model.params._must_replace(slot.own_name)
        if node is not None and node.shape == slot.node.shape and not result:
            _check_tie(action, slot, sources.setdefault(id(node), (node, slot))[1].node)
        elif attribute or (slot.in_params and _may_hold(slot, node)):
            missing.append(slot)
        else:
            here = "missing" if node is None else node.shape
            raise _other_architecture(
                action, f"{slot.name!r} is {slot.node.shape} in the source but {here} here"
            )
    made = {id(slot.node): node for node, slot in sources.values()}
    left = []
    for node, slot in sources.values():
        if but_parameters and slot.is_parameter and isinstance(node, Variable):
            left.append((node, slot.node))
        else:
            node.copy_from(slot.node)
        node._auto_update = slot.node._auto_update
    for slot in missing:
        if id(slot.node) not in made:
            made[id(slot.node)] = node = twin(slot.node, slot.node.as_ndarray())
            if isinstance(node, Variable):
                node._constant = slot.model.params._frozen
        slot.put(made[id(slot.node)])
    models = dict(ours._walk())
    for path, source_model in theirs._walk():
        check_buffers(action, source_model)
        if source_model.SERIALIZED:
            _copy_attributes(models[path], source_model)
    return left


def check_buffers(action: str, model: "Model") -> None:
    """Complain of state that ``self.mean = ...`` has replaced by a Node, which is no slot."""
    for name in model._params._buffers.difference(model.SERIALIZED):
        if is_unrecorded_result(vars(model).get(name)):
            complain(
                f"{action}: {name} is left out, as a Node that is no Variable took its place; "
                f"write self.{name}.copy_from(values), or list it in SERIALIZED"
            )


def _may_hold(slot: Slot, old: Node | None) -> bool:
    return old is None or slot.model._may_hold(slot.own_name, old.shape, slot.node.shape)


def _check_tie(action: str, slot: Slot, first: Node) -> None:
    if first is slot.node or np.array_equal(first._host_value(), slot.node._host_value(), True):
        return
    raise _other_architecture(
        action, f"{slot.name!r} is tied to another weight here, but not in the source"
    )


def _copy_attributes(ours: "Model", theirs: "Model") -> None:
    in_slots = {slot.keys[0] for slot in own_slots(theirs) if not slot.in_params}
    targets, sources = ours._running_statistics(), theirs._running_statistics()
    for name in theirs.SERIALIZED:
        if name in targets and name in sources and targets[name].shape == sources[name].shape:
            targets[name].copy_from(sources[name])
            undo.forget(ours.params.values())
        elif name in ours.SERIALIZED and name not in in_slots and hasattr(theirs, name):
            setattr(ours, name, copy.deepcopy(getattr(theirs, name)))
