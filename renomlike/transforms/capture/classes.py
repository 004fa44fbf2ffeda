"""What the search needs to know of a class: where its state lies, and whose code reads it."""

import builtins
import collections
import functools
import inspect
import types
from types import FunctionType

import numpy as np

from ...base.packages import FOLDER, folders

PLAIN = bool, int, float, complex, str, bytes, np.generic, np.dtype, range, types.NoneType
_STANDARD = frozenset(
    kind
    for module in (builtins, collections, functools, types)
    for kind in vars(module).values()
    if isinstance(kind, type)
)
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def is_native(kind: type) -> bool:
    """Whether a class is written in C."""
    return bool(kind.__flags__ & _IMMUTABLE)


def is_ours(function: FunctionType) -> bool:
    """CuPy's count too, as its globals are caches of kernels. Its random seeds are on the host."""
    file, ours = str(function.__globals__.get("__file__")), (FOLDER, *folders("cupy", "cupyx"))
    return file.startswith(ours) and not file.startswith(folders("cupy.random"))


def _is_our_class(kind: type) -> bool:
    try:
        return inspect.getfile(kind).startswith(FOLDER)
    except (OSError, TypeError):  # It was typed in, or is built in.
        return False


def native_base(kind: type) -> type:
    """The nearest class that is written in C. Python's own add only a dict or slots to it."""
    return next(
        base
        for base in kind.__mro__
        if is_native(base) or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def has_hidden_state(value: object, base: type) -> bool:
    """Compiled functions and descriptors have none, and what hashes by value cannot change."""
    if callable(value) or hasattr(base, "__get__"):
        return False
    try:
        return base.__hash__(value) == object.__hash__(value)  # type: ignore[call-arg]
    except TypeError:
        return True


def may_be_called(value: object) -> bool:
    """So ``model.train()`` does not lead to a data set that some object keeps as ``train``."""
    return callable(value) or hasattr(type(value), "__get__")


def function_in(member: object) -> FunctionType | None:
    """The function behind a member of a class. Wrappers are looked through."""
    if isinstance(member, staticmethod | classmethod | property):
        member = member.fget if isinstance(member, property) else member.__func__
    if type(member) is not FunctionType:
        return None
    return function_in(vars(member).get("__wrapped__")) or member


def is_hidden_special(name: str, member: object) -> bool:
    """Whether it is a special method, which Python calls unnamed, inside a decorator's object."""
    is_field = isinstance(member, types.GetSetDescriptorType | types.MemberDescriptorType)
    is_special = name.startswith("__") and name.endswith("__") and not is_field
    return is_special and function_in(member) is None and may_be_called(member)


def _is_compiled(member: object) -> bool:
    """Whether it is a method or a property from an extension module, such as Cython makes."""
    kind = type(member)
    return hasattr(kind, "__get__") and native_base(kind) not in _STANDARD


class Members:
    """What a class defines or inherits.

    Attributes:
        is_ours: Whether it is, or derives from, a class of this library.
        compiled: The names of the members that could read any attribute unseen.
    """

    def __init__(self, kind: type) -> None:
        members = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items()}
        self.is_ours = any(map(_is_our_class, kind.__mro__))
        self.guarded = members.get("_guarded_in_capture")
        self.has_dict = "__dict__" in members
        self.slots = [k for k, each in members.items() if type(each) is types.MemberDescriptorType]
        self.getters = {k: each.fget for k, each in members.items() if type(each) is property}
        self.compiled = {k for k, each in members.items() if _is_compiled(each)}
