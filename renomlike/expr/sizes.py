"""Running a function of sizes once, so that its result for other sizes costs only the arithmetic.

The function is given a `Size` for each large number. A `Tape` notes every operation on one, and
the outcome of each that the function could branch on. Other numbers for which those outcomes are
the same would take the same path, so the tape alone gives their result.
"""

import functools
import math
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar, cast

from .trace import picker

F = TypeVar("F", bound=Callable)

SMALL = 9
"""Whole numbers up to this are structure, and stay plain."""


class _Traced:
    """A value on a tape."""

    __slots__ = ("_slot", "_tape")

    def __init__(self, tape: "Tape", slot: int) -> None:
        self._tape, self._slot = tape, slot


class _Deferred(_Traced):
    """The result of an `untraced` call. It, or an attribute of it, can only be passed on."""

    def __getattr__(self, name: str) -> "_Deferred":
        return self._tape.defer(getattr, (self, name))

    def __bool__(self) -> bool:
        raise TypeError("a plan cannot branch on the result of an untraced call")


class Size(_Traced):
    """A number that notes what is done with it. To take its plain value fixes it at that.

    Equal whole numbers are one object. As a key it meets no plain number, so no cache mixes them.
    """

    __slots__ = ("_known",)
    __hash__ = object.__hash__

    def __init__(self, tape: "Tape", slot: int) -> None:
        self._tape, self._slot = tape, slot
        self._known: dict[tuple, Any] = {}

    def __index__(self) -> int:
        return int(self._tape.fix(self))

    def __float__(self) -> float:
        return float(self._tape.fix(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._tape.fix(self), digits)

    def __format__(self, spec: str) -> str:
        return format(self._tape.fix(self), spec)

    def __str__(self) -> str:
        return format(self)

    def bit_length(self) -> int:
        return self._tape.apply(lambda n, _: n.bit_length(), self, 0)

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: Any) -> tuple:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> tuple:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return self if self > 0 else -self  # type: ignore[operator]


def _method(function: Callable[[Any, Any], Any], swapped: bool) -> Callable[[Size, Any], Any]:
    neutral = {operator.add: 0, operator.mul: 1}.get(function)

    def method(self: Size, other: Any) -> Any:
        if (kind := type(other)) not in (Size, int, float, bool):
            return NotImplemented
        if kind is int and other == neutral:
            return self
        if (key := (method, other, kind)) not in self._known:
            a, b = (other, self) if swapped else (self, other)
            self._known[key] = self._tape.apply(function, a, b)
        return self._known[key]

    return method


for _name in "eq ne lt le gt ge".split():
    setattr(Size, f"__{_name}__", _method(getattr(operator, _name), False))
for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():
    setattr(Size, f"__{_name}__", _method(getattr(operator, f"__{_name}__"), False))
    setattr(Size, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), True))


class Tape:
    """What a function did with some numbers, all different and none `SMALL`.

    Only those at the ``free`` positions were Sizes.
    """

    def __init__(
        self, function: Callable[[list[Any]], Any], numbers: Sequence[int], free: Container[int]
    ) -> None:
        self._slots: list[Any] = list(numbers)
        self._constants: dict[tuple, int] = {}
        self._steps: list[tuple[Callable, int, int, int, bool]] = []
        self._calls: list[tuple[Callable, Callable, int]] = []
        sizes = [Size(self, slot) for slot in range(len(numbers))]
        self._sizes: dict[int, Any] = {}
        for slot, number in enumerate(numbers):
            self._sizes[number] = sizes[slot] if slot in free else self.fix(sizes[slot])
        self._result = self._slot_of(function(list(self._sizes.values())))
        del self._sizes, self._constants

    def __call__(self, numbers: Sequence[int]) -> Any:
        """The function's result for as many other numbers; None if it would take another path."""
        slots = [*numbers, *self._slots[len(numbers) :]]
        for function, a, b, slot, is_check in self._steps:
            if not is_check:
                slots[slot] = function(slots[a], slots[b])
            elif function(slots[a], slots[b]) != slots[slot]:
                return None
        for function, arguments, slot in self._calls:
            slots[slot] = function(*arguments(slots))
        return slots[self._result]

    def _new(self, value: object) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _number(self, x: Any) -> int:
        if type(x) is Size:
            return x._slot
        if (key := (x, type(x))) not in self._constants:
            self._constants[key] = self._new(x)
        return self._constants[key]

    def apply(self, function: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
        """An operation on two numbers. A small result, or one that was met before, is checked."""
        a, b = self._number(x), self._number(y)
        result = value = function(self._slots[a], self._slots[b])
        is_float = type(value) is float
        is_check = not is_float and (abs(value) <= SMALL or value in self._sizes)
        if is_check:
            result = self._sizes.get(value, value)
        else:
            result = Size(self, self._new(value))
            if not is_float:
                self._sizes[value] = result
        self._steps.append((function, a, b, self._number(result), is_check))
        return result

    def fix(self, size: Size) -> int:
        value = self._slots[size._slot]
        self.apply(operator.eq, size, value)
        return value

    def defer(self, function: Callable, arguments: Sequence[Any]) -> _Deferred:
        """A call that is made once all checks have passed."""
        self._calls.append((function, picker([*map(self._slot_of, arguments)]), self._new(None)))
        return _Deferred(self, self._calls[-1][-1])

    def _slot_of(self, value: Any) -> int:
        if isinstance(value, _Traced):
            return value._slot
        if _tape_in((value,)) is None:
            return self._new(value)
        return self.defer(_maker(type(value)), value)._slot


def _maker(kind: type) -> Callable:
    return kind if kind not in (tuple, list) else lambda *items: kind(items)


def _tape_in(values: Sequence[Any]) -> Tape | None:
    for value in values:
        if isinstance(value, _Traced):
            return value._tape
        if isinstance(value, tuple | list) and (tape := _tape_in(value)):
            return tape
    return None


def untraced(function: F) -> F:
    """For a function whose result is only passed on. A tape calls it, whatever path it takes."""

    @functools.wraps(function)
    def call(*arguments: object) -> object:
        tape = _tape_in(arguments)
        return tape.defer(function, arguments) if tape else function(*arguments)

    return cast(F, call)


def gcd(a: Any, b: Any) -> int:
    """``math.gcd``, which leaves a `Size` free."""
    size = a if type(a) is Size else b
    return size._tape.apply(math.gcd, a, b) if type(size) is Size else math.gcd(a, b)
