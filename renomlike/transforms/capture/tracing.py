"""Finding out which code a step runs, and which names that code mentions."""

import contextlib
import cProfile
import dis
import functools
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

# They take from the world, or give to it, through no object that could be read.
_EFFECTS = {print, input, open, os.open, os.stat, os.write, os.urandom}
_EFFECTS |= {time.time, time.time_ns, time.monotonic, time.perf_counter, time.process_time}
_EFFECT_IDS = frozenset(map(id, _EFFECTS))
LOCKS = type(threading.Lock()), type(threading.RLock())  # One counts only if the step takes it.
_BY_STRING = frozenset(
    "getattr hasattr setattr delattr attrgetter methodcaller __getattribute__ __setattr__".split()
)
_WHOLESALE = frozenset({"vars", "dir", "globals", "__dict__"})
_FORMAT_FIELD = re.compile(r"%\d*[a-z]|\{.*?\}")


class Trace:
    """What this thread runs inside ``with trace.following()``."""

    def __init__(self) -> None:
        self._code: dict[int, CodeType] = {}  # By id, because hashing code is slow.
        self._effects: dict[int, str] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        entered, effects = self._code, self._effects

        def note(frame: FrameType, event: str, function: Any) -> None:
            if event == "call":
                code = frame.f_code
                entered[id(code)] = code
            elif event == "c_call" and id(function) in _EFFECT_IDS:
                effects[id(frame.f_code)] = function.__name__
            elif event == "c_call" and type(function.__self__) in LOCKS:
                effects[id(frame.f_code)] = "Lock.acquire"

        before: Any = sys.getprofile()
        sys.setprofile(note)
        try:
            yield
        finally:
            before.enable() if isinstance(before, cProfile.Profile) else sys.setprofile(before)

    def ran(self, code: CodeType) -> bool:
        return id(code) in self._code

    def effect_of(self, code: CodeType) -> str | None:
        """The name of a function such as ``print`` or ``time.time`` that this code called."""
        return self._effects.get(id(code))


class Names(NamedTuple):
    """What a piece of code mentions.

    Attributes:
        variables: Globals.
        attributes: What follows a dot.
        methods: The same, where it is only called.
        modules: What it imports.
        strings: Constants that could be names, or the start or the end of one.
        computes_names: Whether it looks attributes up by strings.
        reads_all: Whether it takes all attributes of an object at once.
    """

    variables: frozenset[str]
    attributes: frozenset[str]
    methods: frozenset[str]
    modules: frozenset[str]
    strings: frozenset[str]
    computes_names: bool
    reads_all: bool


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    variables: set[str] = set()
    attributes: set[str] = set()
    methods: set[str] = set()
    modules: set[str] = set()
    computes_names = not _BY_STRING.isdisjoint(code.co_names)
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            modules.add(instruction.argval)
        elif instruction.opname == "MATCH_CLASS":
            attributes.add("__match_args__")
            computes_names = True
        elif instruction.opname == "LOAD_METHOD" or (
            instruction.opname == "LOAD_ATTR" and "NULL|self" in instruction.argrepr  # From 3.12.
        ):
            methods.add(instruction.argval)
        elif instruction.opcode in dis.hasname:
            is_variable = instruction.opname.endswith(("_GLOBAL", "_NAME"))
            (variables if is_variable else attributes).add(instruction.argval)
    texts = [text for c in code.co_consts for text in (c if type(c) is tuple else (c,))]
    pieces = {p for text in texts if type(text) is str for p in _FORMAT_FIELD.split(text)}
    return Names(
        frozenset(variables),
        frozenset(attributes),
        frozenset(methods),
        frozenset(modules),
        frozenset(filter(str.isidentifier, pieces)),
        computes_names,
        not _WHOLESALE.isdisjoint(code.co_names),
    )
