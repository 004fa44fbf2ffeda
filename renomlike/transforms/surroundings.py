"""The Python values that a step can reach by name, and that a CUDA graph would freeze.

The search starts from the step's closure and globals, and follows the functions, containers and
attributes that the user's code names. It does not enter other libraries' code.
"""

import dis
import functools
import random
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..core import Node, Variable
from ..layers.model import Model
from ..layers.sequential import Sequential

_PACKAGE = __name__.partition(".")[0] + "."
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (bool, int, float, str, bytes, np.generic)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_MOST_ITEMS = 256  # Of a longer container only the length is followed.
_MOST_PLACES = 20_000
_MOST_BYTES = 1 << 14  # A host array up to this size is also compared by its values.
_ABSENT = object()


class Place(NamedTuple):
    """A variable, attribute or item, with the value that it had."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    value: Any


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and bool(a == b))


def _holds_results(value: Any) -> bool:
    """Whether this is a Node that was computed on the device, or a tuple of such."""
    if type(value) is tuple:
        return bool(value) and all(map(_holds_results, value))
    return isinstance(value, Node) and not isinstance(value, Variable) and value._device is not None


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that the code mentions."""
    variables = {i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")}
    attributes = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            variables |= _names(inner)[0]
            attributes |= _names(inner)[1]
    return frozenset(variables), frozenset(attributes)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _item(items: list, index: int) -> Any:
    return items[index] if index < len(items) else _ABSENT


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return str(generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state(legacy=False)
    return [np.asarray(part).tobytes() for part in (*state["state"].values(), state["gauss"])]


class _Search:
    """One pass from the roots, following the attributes in ``names``, to which it adds."""

    def __init__(self, roots: Iterable[Any], names: set[str], home: str) -> None:
        self.places: dict[Any, Place] = {}
        self.generators: list[Any] = [np.random, random]
        self._names, self._home = names, home
        self._queue, seen = [("the step", root) for root in roots], set()
        for label, value in self._queue:
            if id(value) not in seen and len(self.places) < _MOST_PLACES:
                seen.add(id(value))
                self._enter(label, value)

    def _is_users(self, module: Any) -> bool:
        if not isinstance(module, str) or (module + ".").startswith(_PACKAGE):
            return False
        file = getattr(sys.modules.get(module), "__file__", None)
        inside = file.startswith(_INSTALLED) if file else module in sys.builtin_module_names
        return not inside or module.partition(".")[0] == self._home

    def _add(self, key: Any, name: str, get: Callable[[], Any], put: Any = None) -> None:
        if key not in self.places:
            self.places[key] = place = Place(name, get, put, get())
            self._queue.append((name, place.value))

    def _add_entries(self, mapping: Any, keys: Iterable[Any], name: str, owner: Any = None) -> None:
        """``name`` is a format for the key. ``owner`` is an object whose attributes they are."""
        put = mapping.__setitem__ if owner is None else functools.partial(setattr, owner)
        for key in keys:
            get = functools.partial(mapping.get, key, _ABSENT)
            place = id(mapping if owner is None else owner), key
            self._add(place, name.replace("%", str(key)), get, functools.partial(put, key))

    def _enter(self, label: str, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._enter_function(value)
        elif isinstance(value, MethodType):
            self._queue += [
                (label, value.__func__),
                (type(value.__self__).__name__, value.__self__),
            ]
            if type(value.__self__).__module__.startswith(_PACKAGE):  # A Trainer's own step.
                self._queue += [(k, v) for k, v in vars(value.__self__).items() if callable(v)]
        elif isinstance(value, functools.partial):
            self._queue += [(label, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, staticmethod | classmethod | property):
            self._queue.append(
                (label, getattr(value, "fget", None) or getattr(value, "__func__", 0))
            )
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, list | tuple | dict):
            self._enter_container(label, value)
        elif isinstance(value, ModuleType | type):
            if self._is_users(value.__module__ if isinstance(value, type) else value.__name__):
                named = self._names & vars(value).keys()
                self._add_entries(vars(value), named, f"{value.__name__}.%", value)
                self._queue += [(label, base) for base in getattr(value, "__bases__", ())]
        elif not isinstance(value, np.ndarray) and type(getattr(value, "__dict__", 0)) is dict:
            self._enter_object(value)

    def _enter_function(self, function: FunctionType) -> None:
        self._queue.append((function.__name__, getattr(function, "__wrapped__", None)))
        if not self._is_users(function.__globals__.get("__name__", "")):
            return
        code, space = function.__code__, function.__globals__
        variables, attributes = _names(code)
        self._names |= attributes
        self._add_entries(space, variables & space.keys(), "%")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            put = functools.partial(setattr, cell, "cell_contents")
            self._add(id(cell), name, functools.partial(_contents, cell), put)
        self._queue += [
            ("a default", function.__defaults__),
            ("a default", function.__kwdefaults__),
        ]

    def _enter_container(self, label: str, items: Any) -> None:
        if not isinstance(items, tuple):
            self._add(id(items), f"len({label})", items.__len__)
        if len(items) > _MOST_ITEMS:
            return
        if isinstance(items, dict):
            self._add_entries(items, list(items), f"{label}[%]")
        elif isinstance(items, tuple):
            self._queue += [(label, item) for item in items]
        else:
            for k in range(len(items)):
                get, put = (
                    functools.partial(_item, items, k),
                    functools.partial(items.__setitem__, k),
                )
                self._add((id(items), k), f"{label}[{k}]", get, put)

    def _enter_object(self, value: Any) -> None:
        kind, attributes = type(value), vars(value)
        if isinstance(value, Sequential):
            self._queue.append((kind.__name__, value._layers))
        if not kind.__module__.startswith(_PACKAGE):
            self._queue.append((kind.__name__, kind))
            named = [name for name in self._names if name in attributes or hasattr(kind, name)]
        elif kind.__module__.startswith(_PACKAGE + "layers") and not isinstance(value, Model):
            named = list(attributes)
        else:
            return  # Our Models and optimizers tell the graph what it depends on themselves.
        self._add_entries(attributes, named, f"{kind.__name__}.%", value)


class Surroundings:
    """What a step and its arguments lead to, as it is just before a run.

    Attributes:
        stored: The places in which that run left Nodes that it computed, found by `after_run`.
    """

    def __init__(self, step: Any, arguments: Iterable[Any]) -> None:
        home = str(getattr(step, "__module__", "")).partition(".")[0]
        roots, names, known = [step, *arguments], {"__call__", "forward"}, 0
        while known < len(names):
            known, search = len(names), _Search(roots, names, home)
        self._places = list(search.places.values())
        self._arrays = [
            (place, place.value.tobytes())
            for place in self._places
            if type(place.value) is np.ndarray and place.value.nbytes <= _MOST_BYTES
        ]
        self._draws = [(generator, _state(generator)) for generator in search.generators]
        self.stored: list[Place] = []

    def after_run(self) -> None:
        """Find `stored`. Those places are results of the step, so `changed` ignores them."""
        places, self._places = self._places, []
        for place in places:
            value = place.get()
            is_result = value is not place.value and _holds_results(value)
            (self.stored if is_result else self._places).append(place)

    def drew_numbers(self) -> bool:
        """Whether random numbers have been drawn on the host."""
        return any(_state(generator) != state for generator, state in self._draws)

    def changed(self) -> str | None:
        """The name of a value that is no longer as it was."""
        for name, get, _, value in self._places:
            if get() is not value and not _same(get(), value):
                return name
        for place, values in self._arrays:
            if place.value.tobytes() != values:
                return place.name
        return None
