"""Finding the names of which code takes only a size or one item, as in ``len(vocabulary)``.

The guard need not compare all that is in such a container, which may be a whole data set.
"""

import dis
import functools
from collections.abc import Callable
from operator import attrgetter
from types import CodeType
from typing import Any

import numpy as np

ALL: Any = object()
SIZE: Any = object()

SIZE_OF: dict[type, Callable[[Any], object]] = dict.fromkeys([dict, list, tuple, set], len)
SIZE_OF[np.ndarray] = attrgetter("shape")
"""The types that can be glanced at. A subclass could answer from anything that it holds."""

_VARIABLE = "_GLOBAL", "_NAME", "DEREF"
_BY_STRING = frozenset({"locals", "eval", "exec"})


@functools.lru_cache(maxsize=4096)
def glances_in(code: CodeType) -> frozenset[tuple[str, object]]:
    """Pairs of ``"variable"`` or ``".attribute"`` and what is taken: `ALL`, `SIZE` or a key."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PRECALL"]
    return frozenset(
        (
            step.argval if step.opname.endswith(_VARIABLE) else f".{step.argval}",
            _taken(steps, position) if _BY_STRING.isdisjoint(code.co_names) else ALL,
        )
        for position, step in enumerate(steps)
        if step.opcode in dis.hasname or step.opname.endswith("DEREF")
    )


def _taken(steps: list[dis.Instruction], position: int) -> object:
    if not steps[position].opname.startswith("LOAD_"):
        return ALL
    match [(step.opname, step.argval) for step in steps[position + 1 : position + 3]]:
        case [("LOAD_ATTR", "shape"), _]:
            return SIZE
        case [("LOAD_CONST", str(key)), ("BINARY_SUBSCR", _)]:
            return key
        case [("LOAD_CONST", str(key)), ("BINARY_OP", _)] if steps[position + 2].argrepr == "[]":
            return key  # From Python 3.14.
        case [("CALL", 1), _] if _follows_len(steps, position):
            return SIZE
    return ALL


def _follows_len(steps: list[dis.Instruction], end: int) -> bool:
    """Whether all that leads up to this position is ``len(variable.attribute...``."""
    start = end
    while steps[start].opname == "LOAD_ATTR":
        start -= 1
    function, *argument = steps[start - 1 : end + 1]
    return (
        (function.opname, function.argval) == ("LOAD_GLOBAL", "len")
        and argument[0].opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW")
        and not any(step.is_jump_target for step in argument)
    )
