"""Finding the Python state that a step can reach, which a CUDA graph would freeze.

The search starts from the step and its arguments. It enters a function only if the step ran it,
and follows the variables and attributes that such functions mention, and every item of a container
(but see `glances`). All code is treated alike, whoever wrote it, except for the globals of this
library and CuPy.

A class of ours whose state a replay keeps up to date by itself, or which holds caches, has a tuple
``_guarded_in_capture``. Of the attributes that only our own code reads, just those are followed.
"""

import datetime
import functools
import gc
import operator
import random
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ...core import Node, Op, Variable
from ...core.record import Record
from ...cuda import runtime
from ...cuda.gpuvalue import GPUValue
from ...cuda.lowering.pending import Pending
from ...layers.model import Model
from . import places
from .classes import (
    PLAIN,
    Members,
    function_in,
    has_hidden_state,
    is_hidden_special,
    is_native,
    is_ours,
    may_be_called,
    native_base,
)
from .glances import ALL, SIZE, SIZE_OF, glances_in
from .places import Access, Memory, Place, Summary, value_at
from .tracing import LOCKS, Trace, names_in

_MOST_ITEMS = 20_000  # In one container. Reading them takes about a millisecond.
_MOST_BYTES = 1 << 26  # In one array.
_METADATA = {*functools.WRAPPER_ASSIGNMENTS, "__dict__", "__class__", "__annotations__"}

_CAPSULE = type(datetime.datetime_CAPI)  # As np.errstate keeps its settings in.
_CONSTANTS = types.EllipsisType, types.NotImplementedType, CodeType, _CAPSULE
_LEAVES = *PLAIN, *_CONSTANTS, *LOCKS, GPUValue, Pending, Record
_GENERATORS = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random
# Types written in C whose state is all in the objects that they refer to.
_CHANGING = set, deque
_CACHED_FUNCTION = type(functools.cache(len))
_FIXED: tuple[type, ...] = (
    *(tuple, frozenset, slice, functools.partial),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
    *(type({}.keys()), type({}.values()), type({}.items())),
)


class Search:
    """All that the code in a trace can reach from the roots.

    Attributes:
        places: The variables, attributes and items.
        summaries: Lengths, keys and the values of arrays.
        generators: Sources of random numbers.
        unreadable: What it found whose state it cannot tell, or cannot afford to.
        idle: The code of the functions that it found but did not enter, as they had not run.
        kept: What must stay alive though it is in no place: an id or a graph may point at it.
    """

    def __init__(self, roots: Iterable[Any], trace: Trace) -> None:
        self.places: list[Place] = []
        self.summaries: list[Summary] = []
        self.generators: list[Any] = []
        self.unreadable: list[str] = []
        self.idle: list[CodeType] = []
        self.kept = list(roots)
        self._trace = trace
        self._seen: dict[int, Any] = {}
        self._weakly_held: set[int] = set()
        self._globals: set[tuple[int, str]] = set()
        self._queue = deque(("an argument", root) for root in self.kept)
        self._members: Callable[[type], Members] = functools.cache(Members)
        # Attribute names: those in our own code, and those that others read, call or compute.
        self._our_names: set[str] = set()
        self._names: set[str] = set()
        self._called: set[str] = set()
        self._strings: set[str] = set()
        self._affixes: set[str] = set()
        self._computes_names = False
        self._taken: defaultdict[str, set[object]] = defaultdict(set)  # See `glances_in`.
        self._extensible: list[tuple[str, dict[str, Any]]] = []
        # Each takes the names known so far. More of them turn up as functions are entered.
        self._scans: list[Callable[[], None]] = []
        while self._queue:
            self._drain()
            self._names |= self._strings if self._computes_names else set()
            for scan in self._scans:
                scan()
        self._scans.clear()
        self._watch_absent_names()

    def _drain(self) -> None:
        while self._queue:
            name, value = self._queue.popleft()
            if type(value) is str:
                self._strings.add(value)
            elif type(value) in (np.void, np.record):  # A view of a row.
                self._enter_array(name, value)
            elif not issubclass(type(value), _LEAVES) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._enter(name, value)

    def _watch_absent_names(self) -> None:
        """For objects that gain attributes freely, watch only for those that the step mentions."""
        mentioned = frozenset(self._names | self._called) - _METADATA
        for name, space in self._extensible:
            read = len if "" in self._affixes else mentioned.difference(space).isdisjoint
            self._summary(f"the set of attributes of {name}", read, space)

    def _follow(self, name: str, values: Iterable[Any]) -> None:
        self._queue.extend((name, value) for value in values)

    def _keep(self, name: str, values: list[Any]) -> None:
        self.kept += values
        self._follow(name, values)

    def _place(self, name: str, access: Access, mention: str | None = None) -> None:
        """``mention`` is for a place that code can reach only by that name."""
        value = value_at(access[0])
        self.places.append(Place(name, *access, value))
        if mention and type(value) in SIZE_OF:
            self._glance(name, value, mention)
        else:
            self._queue.append((name, value))

    def _glance(self, name: str, items: Any, mention: str) -> None:
        """Watch as much of a container as the code that has been entered so far takes."""
        watched: set[object] = set()

        def scan() -> None:
            for part in self._parts_taken(items, mention) - watched:
                watched.add(part)
                if part is ALL:
                    self._follow(name, [items])
                elif part is SIZE:
                    self._summary(f"the size of {name}", SIZE_OF[type(items)], items)
                else:
                    self._place(f"{name}[{part}]", places.entry(items, part))

        self._scans.append(scan)

    def _parts_taken(self, items: object, mention: str) -> set[object]:
        parts = self._taken[mention]
        unseen = mention[0] == "." and (self._computes_names or mention[1:] in self._our_names)
        if unseen or "" in self._affixes or ALL in parts or not parts:
            return {ALL}
        return parts if type(items) is dict or parts == {SIZE} else {ALL}

    def _summary(self, name: str, read: Callable[[Any], Any], owner: object) -> None:
        self.summaries.append(Summary(name, functools.partial(read, owner), read(owner)))

    def _namespace(
        self,
        prefix: str,
        access: Callable[..., Access],
        owner: object,
        keys: Iterable[str],
        named: Callable[[set[str]], set[str]],
        by_name: bool = False,
    ) -> None:
        """Add a place for each key as soon as ``named(keys)`` includes it, or it may be called."""
        left = {key for key in keys if type(key) is str} - _METADATA

        def scan() -> None:
            called = {k for k in left & self._called if may_be_called(access(owner, k)[0]())}
            for key in sorted(named(left) | called):
                left.remove(key)
                self._place(prefix + key, access(owner, key), f".{key}" if by_name else None)

        if left:
            self._scans.append(scan)

    # ---- One case for each way in which Python stores state ----

    def _enter(self, name: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, type):
            self._enter_class(value)
        elif issubclass(kind, ModuleType):
            space = vars(value)
            self._summary(f"the number of attributes of {value.__name__}", len, space)
            self._namespace(f"{value.__name__}.", places.entry, space, space, self._names.__and__)
        elif issubclass(kind, Node):  # A graph points at its values, and follows them there.
            self._namespace(f"{name}.", places.entry, vars(value), vars(value), self._names.__and__)
            if value._device is None and not isinstance(value, Variable):  # Read on the host.
                self._enter_array(name, value)
        elif issubclass(kind, _GENERATORS):
            self.generators.append(value)
        elif not runtime.is_cupy(value):
            self._enter_attributes(name, value)
            self._enter_native(name, value, native_base(kind))

    def _enter_native(self, name: str, value: Any, base: type) -> None:
        """The state that lies in the part of an object that is written in C."""
        if base is object or base is types.SimpleNamespace:
            return
        if base is FunctionType:
            self._enter_function(value)
        elif issubclass(base, (dict, list, *_CHANGING)):
            self._enter_container(name, value)
        elif base in (property, staticmethod, classmethod):
            self._follow(name, filter(callable, gc.get_referents(value)))
        elif issubclass(base, _FIXED):
            self._follow(name, gc.get_referents(value))
        elif base is _CACHED_FUNCTION:  # It refers to its results, or to a dict of them.
            unbounded = value.cache_info().maxsize is None
            parts = gc.get_referents(value)
            self._keep(name, [part for part in parts if unbounded or type(part) is not dict])
        elif issubclass(base, weakref.ref):
            self._summary(name, places.is_alive, value)
            self._weakly_held.add(id(value()))
            self._follow(name, [value()])
        elif base is ContextVar:
            self._place(name, places.context(value))
        elif issubclass(base, (np.ndarray, bytearray, memoryview)):
            self._enter_array(name, value)
        elif base in (operator.attrgetter, operator.methodcaller):
            self._computes_names = True
            self._follow(name, gc.get_referents(value))
        elif has_hidden_state(value, base):
            self.unreadable.append(f"{name}, an object of type {type(value).__name__}")

    def _enter_container(self, name: str, items: Any) -> None:
        if len(items) > _MOST_ITEMS:
            self.unreadable.append(f"{name}, which has too many items to check on each call")
        elif isinstance(items, dict):
            self._summary(f"the keys of {name}", list, items)
            self._follow(name, items)
            for key in dict.keys(items):
                label = key if isinstance(key, str | int) else "..."
                self._place(f"{name}[{label}]", places.entry(items, key))
        elif isinstance(items, list):
            self._summary(f"len({name})", len, items)
            for index in range(len(items)):
                self._place(f"{name}[{index}]", places.item(items, index))
        else:
            self._summary(name, places.referents, items)
            self._keep(name, gc.get_referents(items))

    def _enter_array(self, name: str, array: Any) -> None:
        values = np.asarray(array)
        if values.nbytes > _MOST_BYTES:
            self.unreadable.append(f"{name}, an array that is too large to check on each call")
            return
        self.summaries.append(
            Summary(name, functools.partial(Memory, array), Memory(array, keep=True))
        )
        if values.dtype == object:
            self._follow(name, [tuple(values.flat)])

    def _enter_attributes(self, name: str, value: object) -> None:
        kind, members = type(value), self._members(type(value))
        guarded = members.guarded
        prefix = f"{name}." if is_native(kind) else f"{kind.__name__}."
        space = object.__getattribute__(value, "__dict__") if members.has_dict else {}
        held = set(guarded or ())
        if isinstance(value, Model):  # Our own code finds these without naming them.
            held |= {key for key, item in space.items() if isinstance(item, Model | Variable)}

        def named(keys: set[str]) -> set[str]:
            if any(key in self._names or key in self._called for key in members.compiled):
                return set(keys)
            ours = keys & self._our_names if members.is_ours and guarded is None else ()
            affixes = tuple(self._affixes)
            built = (k for k in keys if k.startswith(affixes) or k.endswith(affixes))
            return {*ours, *(keys & self._names), *(keys & held), *(built if affixes else ())}

        by_name = guarded is None and not members.compiled
        self._namespace(prefix, places.entry, space, space, named, by_name)
        if kind is types.SimpleNamespace or (members.has_dict and guarded is not None):
            self._extensible.append((name, space))
        if is_native(kind):
            return
        self._namespace(prefix, places.attribute, value, members.slots, named)
        if guarded is not None or isinstance(value, Model):
            # Such an object is known by what it showed to the step: `opt.steps`, say.
            getters = {k: f for k, f in members.getters.items() if type(f) is FunctionType}
            read = [k for k, f in getters.items() if self._trace.ran(f.__code__)]
            shown = read if guarded is not None else [k for k in read if is_ours(getters[k])]
            self._namespace(prefix, places.attribute, value, shown, self._names.__and__)
        if guarded is None:
            self._summary(f"the number of attributes of {name}", len, space)
            self._follow(name, [kind])
            if not (members.is_ours or id(value) in self._weakly_held):  # Both can be assigned.
                self._summary(f"the class of {name}", type, value)
                if members.has_dict:
                    self._summary(f"the attributes of {name}", places.id_of_dict, value)

    def _enter_class(self, kind: type) -> None:
        if is_native(kind) or kind in Op.__mro__:
            return
        if self._members(kind).guarded is not None:
            return
        self._summary(f"the number of attributes of {kind.__name__}", len, vars(kind))
        self._follow(kind.__name__, [*kind.__bases__, type(kind)])
        methods = {key: f for key, member in vars(kind).items() if (f := function_in(member))}
        ours = {key for key, method in methods.items() if is_ours(method)}
        ran = {key for key, method in methods.items() if self._trace.ran(method.__code__)}
        if not issubclass(kind, Node):  # An op is given all that it reads.
            self._follow(kind.__name__, [methods[key] for key in ours & ran])
        self.idle += [methods[key].__code__ for key in methods.keys() - ours - ran]

        hidden = {key for key, member in vars(kind).items() if is_hidden_special(key, member)}

        def named(keys: set[str]) -> set[str]:
            return keys & self._names | keys & self._our_names | keys & (ran | hidden)

        keys = vars(kind).keys() - ours
        self._namespace(f"{kind.__name__}.", places.class_attribute, kind, keys, named)

    def _enter_function(self, function: FunctionType) -> None:
        code = function.__code__
        if not self._trace.ran(code):
            self.idle.append(code)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._place(name, places.cell(cell), None if is_ours(function) else name)
        if not is_ours(function):  # Reloading a module in a notebook replaces these.
            for part in "__code__", "__defaults__", "__kwdefaults__":
                self._place(f"{function.__name__}.{part}", places.attribute(function, part))
        enter = self._enter_our_code if is_ours(function) else self._enter_code
        for each in self._parts_that_ran(code):
            enter(each, function.__globals__)

    def _parts_that_ran(self, code: CodeType) -> Iterator[CodeType]:
        """The code, and the functions and comprehensions inside it."""
        if not self._trace.ran(code):
            self.idle.append(code)
            return
        yield code
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from self._parts_that_ran(inner)

    def _enter_our_code(self, code: CodeType, space: dict[str, Any]) -> None:
        if id(code) in self._seen:
            return
        self._seen[id(code)], names = code, names_in(code)
        self._our_names |= names.attributes | names.methods | names.strings
        for helper in map(space.get, names.variables):
            if type(helper) is FunctionType and self._trace.ran(helper.__code__):
                self._enter_our_code(helper.__code__, helper.__globals__)

    def _enter_code(self, code: CodeType, space: dict[str, Any]) -> None:
        names = names_in(code)
        self._names |= names.attributes
        self._called |= names.methods
        for mention, part in glances_in(code):
            self._taken[mention].add(ALL if "len" in space else part)
        if names.computes_names or names.reads_all:
            self._computes_names = True
            self._strings |= names.strings
            self._affixes |= {""} if names.reads_all else names.strings
        if effect := self._trace.effect_of(code):
            self.unreadable.append(f"{effect}(), which {code.co_name} calls")
        for module in names.modules:
            self._follow(module, [sys.modules.get(m) for m in (module, module.partition(".")[0])])
        variables = names.variables | (names.strings if names.reads_all else frozenset())
        for variable in sorted(variables & space.keys()):
            if (id(space), variable) not in self._globals:
                self._globals.add((id(space), variable))
                self._place(variable, places.entry(space, variable), variable)
