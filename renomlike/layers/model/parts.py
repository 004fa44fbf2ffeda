"""Choosing part of a model by name, and reporting what was left out."""

import glob
from collections.abc import Callable, Iterable, Sequence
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


def _matcher(patterns: Iterable[object]) -> Callable[[set[str]], bool]:
    """A test of whether any pattern fits one of some names. Plain names take no search."""
    texts = {pattern for pattern in patterns if isinstance(pattern, str)}
    wild = [text for text in texts if glob.has_magic(text)]
    return lambda names: (
        not texts.isdisjoint(names)
        or any(fnmatchcase(name, pattern) for pattern in wild for name in names)
    )


class Part:
    """The part of a model that one call saves, loads or freezes.

    Attributes:
        known: Names that a pattern may mean, beside those of the model and of the values given.
    """

    def __init__(
        self, model: Branch | None, only: Names = None, skip: Names = None, strict: bool = True
    ) -> None:
        self.only, self.skip = None if only is None else _listed(only), _listed(skip)
        self._is_wanted, self._is_skipped = _matcher(self.only or ()), _matcher(self.skip)
        self.strict, self.report = strict, Report()
        self.known: list[str] = []
        self.is_whole = strict and only is None and not self.skip
        self._other_names = tree.other_names(model) if model is not None and (only or skip) else {}

    def _names_above(self, name: str) -> set[str]:
        """A dotted name and those of the layers above it, in all their spellings."""
        spellings, found = [name], set()
        for each in spellings:
            for first in accumulate(each.split("."), "{}.{}".format):
                if first not in found:
                    found.add(first)
                    rest = each.removeprefix(first)
                    spellings += [other + rest for other in self._other_names.get(first, ())]
        return found

    def check(self, action: str, names: Sequence[str]) -> None:
        names = [name for name in dict.fromkeys([*names, *self.known]) if name]
        patterns = *(self.only or ()), *self.skip
        known = {""}.union(*map(self._names_above, names if patterns else ()))
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f'{action}: needs names such as "head" or "*.b", not {pattern!r}')
            if not _matcher([pattern])(known):
                shown = ", ".join(names[:8])
                raise ValueError(f"{action}: nothing is named {pattern!r}; the names begin {shown}")

    def takes(self, name: str) -> bool:
        if self.only is None and not self.skip:
            return True
        names = self._names_above(name)
        return (self.only is None or self._is_wanted(names)) and not self._is_skipped(names)

    def chooses(self, name: str) -> bool:
        """`takes`, and a note in the report if not."""
        if not (taken := self.takes(name)):
            self.report.skipped.append(name)
        return taken

    def result(self) -> Report | None:
        return None if self.is_whole else self.report
