"""Choosing part of a model by name, and reporting what was left out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase

Names = str | Iterable[str] | None
"""Dotted names of layers or parameters, in which ``*`` stands for any text."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a dotted name, or that of a layer above it, is one of the patterns or fits one."""
    return any(name == p or fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def check_patterns(action: str, patterns: Iterable[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f'{action}: needs names such as "head" or "*.b", not {pattern!r}')
        if not any(matches(name, [pattern]) for name in names):
            shown = ", ".join([name for name in dict.fromkeys(names) if name][:8])
            raise ValueError(f"{action}: nothing is named {pattern!r}; the names begin {shown}")


@dataclass
class Report:
    """What saving or loading part of a model did, as lists of dotted names.

    Attributes:
        used: What was saved or loaded.
        skipped: What ``only`` and ``skip`` left out.
        missing: What the model has but the file lacks.
        unexpected: What the file has but the model lacks.
        mismatched: What has another shape in the file.
    """

    used: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        left_out = {each.name: getattr(self, each.name) for each in fields(self)[1:]}
        lines = [f"{reason}: {', '.join(names)}" for reason, names in left_out.items() if names]
        return "\n".join([f"used: {len(self.used)}", *lines])


def _listed(names: Names) -> list[str]:
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


class Part:
    """The part of a model that one call saves or loads.

    Attributes:
        known: Names that a pattern may mean, beside those of the model and of the values given.
    """

    def __init__(self, only: Names = None, skip: Names = None, strict: bool = True) -> None:
        self.only = None if only is None else _listed(only)
        self.skip = [] if skip is None else _listed(skip)
        self.strict, self.report = strict, Report()
        self.known: list[str] = []
        self.is_whole = strict and only is None and not self.skip

    def check(self, action: str, names: Sequence[str]) -> None:
        check_patterns(action, [*(self.only or ()), *self.skip], [*names, *self.known])

    def takes(self, name: str) -> bool:
        return (self.only is None or matches(name, self.only)) and not matches(name, self.skip)

    def chooses(self, name: str) -> bool:
        """`takes`, and a note in the report if not."""
        if not self.takes(name):
            self.report.skipped.append(name)
        return self.takes(name)

    def result(self) -> Report | None:
        return None if self.is_whole else self.report
