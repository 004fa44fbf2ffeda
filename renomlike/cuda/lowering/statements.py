"""The named values of a generated kernel, and its index arithmetic.

A thread handles ``V`` neighbouring elements, its *lanes*. A value that differs between them is an
array, and any other a scalar. Each statement stands at the lowest *level* at which its inputs are
known, so that nothing is computed in a loop that it does not depend on.

Lengths, strides and offsets are not written into the text. They arrive in one argument, ``Sizes``.
"""

import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...expr import indices
from ...expr.graph import SHORT, Bound
from ...expr.indices import Atom, Digit, Index, Position, Var
from ...expr.sizes import untraced

_LONGEST_PERIOD = 4096
_MOST_WORK = 1536  # Statements times lanes. Twice as many take four times as long to compile.


@untraced
def _packed(is_narrow: bool, *numbers: int) -> array.array:
    return (
        array.array("I", [n % 2**32 for n in numbers]) if is_narrow else array.array("q", numbers)
    )


@untraced
def exponent(number: int) -> int:
    """That of the least power of two from a number on."""
    return (number - 1).bit_length()


@untraced
def _magic(divisor: int, shift: int) -> int:
    return ((1 << shift) - divisor << 32) // divisor + 1


class Value(NamedTuple):
    """A C expression, the level at which it is known, and whether it differs between the lanes."""

    code: str
    level: int = 0
    varies: bool = False


class Statements:
    """Collects statements, none of them twice.

    Args:
        lanes: ``V``.
        is_narrow: Whether 32 bits hold every index.
        has_short_axis: Whether the lanes are a short axis, taken whole.

    Attributes:
        levels: The statements so far.
        names: The C for each variable.
        period: A variable, a number, and the C for the one modulo the other, which is cheaper. A
            number of 0 is yet to be chosen.
    """

    def __init__(self, lanes: int, is_narrow: bool, has_short_axis: bool) -> None:
        self.lanes, self.is_narrow, self._has_short_axis = lanes, is_narrow, has_short_axis
        self.lane = indices.variable("lane", lanes)
        self.levels: dict[int, list[str]] = defaultdict(list)
        self.names = {"lane": Value("k_", 0, True)}
        self.period: tuple[Index, int, Value] | None = None
        self._sizes: list[int] = []
        self._known: dict[object, Value] = {}
        self._count = 0

    @property
    def is_too_wide(self) -> bool:
        """Whether the text is so long that it had better be written for half the lanes."""
        work = self.lanes * sum(map(len, self.levels.values()))
        return work > _MOST_WORK and self.lanes > 1 and not self._has_short_axis

    def sizes(self) -> array.array:
        """The kernel's last argument."""
        return _packed(self.is_narrow, *self._sizes, 0)

    def size(self, number: int) -> str:
        self._sizes.append(number)
        return f"z_.n[{len(self._sizes) - 1}]"

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}_"

    def let(self, c_type: str, code: str, inputs: Sequence[Value], before: str = "") -> Value:
        """Name an expression of some values. ``before`` are statements that it needs."""
        if (known := self._known.get(before + code)) is not None:
            return known
        name, level = self.fresh(), max([value.level for value in inputs], default=0)
        if any(value.varies for value in inputs):
            value = Value(f"{name}[k_]", level, True)
            text = f"{c_type} {name}[V]; LANES(k_) {{ {before}{value.code} = {code}; }}"
        else:
            value, text = Value(name, level), f"{c_type} {name}; {{ {before}{name} = {code}; }}"
        self.levels[level].append(text)
        self._known[before + code] = value
        return value

    def variable(self, name: str, count: int, value: Value, in_lanes: bool) -> Index:
        """A number in ``range(count)``, of which ``value`` counts whole lanes if ``in_lanes``."""
        self.names[name] = value
        if not in_lanes:
            return indices.variable(name, count)
        packs = indices.variable(name, count // self.lanes)
        return indices.combine([(packs, self.lanes), (self.lane, 1)])

    def index(self, index: Index) -> Value:
        if index not in self._known:
            atoms = list(map(self._atom, index.terms))
            number = str if self._is_small(index) else self._factor
            parts = [
                atom.code if n == 1 else f"{atom.code} * {number(n)}"
                for atom, n in zip(atoms, index.terms.values(), strict=True)
            ]
            if index.offset:
                parts.append(str(index.offset) if number is str else self.size(index.offset))
            self._known[index] = self.let("Offset", " + ".join(parts) or "0", atoms)
        return self._known[index]

    def _is_small(self, index: Index) -> bool:
        """Whether an index only chooses among the lanes, so belongs in the text."""
        is_lane = self._has_short_axis and index.terms and indices.is_fixed(index)
        return bool(is_lane) and index.low >= -SHORT and index.high <= 2 * SHORT

    def _factor(self, n: int) -> str:
        return str(n) if n in (-1, self.lanes) else self.size(n)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Var):
            return Value(atom.name) if atom.low == atom.high else self.names[atom.name]
        if atom not in self._known:
            self._known[atom] = self._digit(atom)
        return self._known[atom]

    def _digit(self, digit: Digit) -> Value:
        index, unit, count = digit
        base, high = self.index(index), index.high
        if self._is_small(index) or (indices.is_fixed(index) and not index.offset):
            return self.let("Offset", f"{base.code} / {unit} % {count}", [base])
        if self.period and index == self.period[0]:
            _, period, column = self.period
            if not period and unit == 1 and count * self.lanes <= _LONGEST_PERIOD:
                self.period = index, (period := count), column
            if period and period % (unit * count) == 0:
                base, high = column, period - 1
        value, high = self._quotient(base, unit), high // unit
        if high < count:
            return value
        code, length = value.code, self.size(count)
        if high < 2 * count:
            return self.let("Offset", f"{code} - ({code} < {length} ? 0 : {length})", [value])
        return self.let(
            "Offset", f"{code} - {self._quotient(value, count).code} * {length}", [value]
        )

    def _quotient(self, value: Value, divisor: int) -> Value:
        if divisor == 1:
            return value
        if (value, divisor) not in self._known:
            code = value.code
            if self.is_narrow:  # Granlund and Montgomery's multiplication and shift.
                shift = exponent(divisor)
                magic = self.size(_magic(divisor, shift))
                code = f"(__umulhi({code}, {magic}) + {code}) >> {self.size(shift)}"
            else:
                code = f"{code} / {self.size(divisor)}"
            self._known[value, divisor] = self.let("Offset", code, [value])
        return self._known[value, divisor]

    def pack(self, index: Index) -> Index | None:
        """The first lane's index, if it is a multiple of ``V`` and the others' follow it."""
        if self.lanes == 1 or self.lanes & self.lanes - 1:
            return None
        parts = indices.split(index, self.lanes)
        if parts is None or parts[1] != self.lane:
            return None
        return parts[0].scaled(self.lanes) if self.is_steady(parts[:1]) else None

    def is_steady(self, position: Position) -> bool:
        """Whether it is the same in all lanes. It may hold ids that were read for each."""
        return not any(self._atom(var).varies for var in indices.variables(position))

    def holds(self, bounds: Sequence[Bound], mask: Value | None) -> Value | None:
        """Whether, beside the mask, all of these hold."""
        for bound in bounds:
            if bound not in self._known:
                index, count = bound
                value = self.index((count % self.lanes == 0 and self.pack(index)) or index)
                length = count if self._is_small(index) else self.size(count)
                code = f"Index({value.code}) < Index({length})"
                self._known[bound] = self.let("bool", code, [value])
            test = self._known[bound]
            mask = self.let("bool", f"{mask.code} && {test.code}", [mask, test]) if mask else test
        return mask
