"""Choosing part of a model by name, and reporting what was left out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from itertools import accumulate

from . import tree
from .tree import Branch

Names = str | Iterable[str] | None
"""Dotted names of layers or parameters, in which ``*`` stands for any text."""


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
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


class Part:
    """The part of a model that one call saves, loads or freezes.

    Attributes:
        known: Names that a pattern may mean, beside those of the model and of the values given.
    """

    def __init__(
        self, model: Branch | None, only: Names = None, skip: Names = None, strict: bool = True
    ) -> None:
        self.only, self.skip = None if only is None else _listed(only), _listed(skip)
        self.strict, self.report = strict, Report()
        self.known: list[str] = []
        self.is_whole = strict and only is None and not self.skip
        self._other_names = tree.other_names(model) if model is not None and (only or skip) else {}

    def _matches(self, name: str, patterns: Sequence[str]) -> bool:
        """Whether a pattern fits a dotted name, or a layer above it by any of that one's names."""
        spellings, used = [name], set()
        for each in spellings:
            if any(
                each == p or fnmatchcase(each, p) or fnmatchcase(each, f"{p}.*") for p in patterns
            ):
                return True
            for first in accumulate(each.split("."), "{}.{}".format):
                if first not in used:
                    used.add(first)
                    rest = each.removeprefix(first)
                    spellings += [other + rest for other in self._other_names.get(first, ())]
        return False

    def check(self, action: str, names: Sequence[str]) -> None:
        names = [name for name in dict.fromkeys([*names, *self.known]) if name]
        for pattern in (*(self.only or ()), *self.skip):
            if not isinstance(pattern, str):
                raise TypeError(f'{action}: needs names such as "head" or "*.b", not {pattern!r}')
            if not any(self._matches(name, [pattern]) for name in ("", *names)):
                shown = ", ".join(names[:8])
                raise ValueError(f"{action}: nothing is named {pattern!r}; the names begin {shown}")

    def takes(self, name: str) -> bool:
        wanted = self.only is None or self._matches(name, self.only)
        return wanted and not (self.skip and self._matches(name, self.skip))

    def chooses(self, name: str) -> bool:
        """`takes`, and a note in the report if not."""
        if not (taken := self.takes(name)):
            self.report.skipped.append(name)
        return taken

    def result(self) -> Report | None:
        return None if self.is_whole else self.report
