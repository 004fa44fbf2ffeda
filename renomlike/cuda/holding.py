"""What a `GPUValue` holds: a CuPy array or, in a captured step, perhaps an expression.

An expression's operands must never change, but a GPUValue can be written to. So it waits only
until someone asks for its array, and then gets memory that no expression reads.
"""

import weakref
from collections.abc import Callable
from typing import Any, Self

from ..base.layout import row_major
from ..base.types import CupyArray
from . import runtime
from .lowering import fusion
from .lowering.pending import Pending
from .sharing import SharedValue
from .types import Value

_DEEPEST = 32  # Views of views, as a loop of ``rest = rest[1:]`` makes.


class Holder(SharedValue):
    """The values behind a GPUValue.

    Attributes:
        _base: What it is a view of, while both wait.
        _depth: How many such bases there are.
        _views: The other way, each with the function that makes it.
    """

    _read_only, _depth = False, 0
    _base: "Holder | None" = None
    _views: list[tuple[weakref.ref, Callable]] | None = None

    @classmethod
    def _wrap(cls, array: Value, read_only: bool = False) -> Self:
        value = cls.__new__(cls)
        value._array, value._read_only = array, read_only
        return value

    @classmethod
    def _waiting(cls, value: Value) -> Self:
        """One for an expression, which may then fuse with what reads it."""
        result = cls._wrap(value)
        runtime.local.watch.waiting.append(weakref.ref(result))
        return result

    @property
    def _held(self) -> Value:
        """The array or the expression: the one way in."""
        if runtime.local.watch is not None:
            runtime.local.watch.uses(self)
        return self.__dict__["_array"]

    @property
    def _array(self) -> CupyArray:
        if isinstance(self._held, Pending):
            self._settle()
        return self.__dict__["_array"]

    @_array.setter
    def _array(self, array: Value) -> None:
        self.__dict__["_array"] = array

    def _settle(self, array: CupyArray | None = None) -> None:
        """Stop waiting, together with its base and all views of that."""
        if array is None and self._base is not None:
            return self._base._settle()
        value, views = self.__dict__["_array"], self._views or ()
        if isinstance(value, Pending):
            array = fusion.copy(value, row_major(value.ndim)) if array is None else array
            self._array, self._base, self._views = array, None, None
            for known, how in views:
                if (view := known()) is not None:
                    view._settle(how(array))

    def __getstate__(self) -> object:
        self._settle()
        return super().__getstate__()

    def _lasting(self) -> Value | None:
        """The values if nothing can change them, as is so for a captured step's arguments too."""
        value = self._held
        is_argument = self._read_only and value.dtype.kind in "biu" and runtime.local.watch
        return value if is_argument or isinstance(value, Pending) else None

    def _snapshot(self) -> Value:
        value = self._lasting()
        return self._array.copy() if value is None else value

    def _view(self, array: Value) -> Self:
        return self._wrap(array, self._read_only)

    def _moved(self, how: Callable[[Any], Any]) -> Self:
        """A view, by a function that takes arrays and expressions alike."""
        view = self._view(how(value := self._held if self._depth < _DEEPEST else self._array))
        if isinstance(value, Pending):
            view._base, view._depth, self._views = self, self._depth + 1, self._views or []
            self._views.append((weakref.ref(view), how))
        return view

    def _takes_over(self, other: "Holder") -> bool:
        """Hold another's expression in place of its own, unless a view would miss that."""
        old, new = self._held, other._held
        is_free = isinstance(old, Pending) and not (self._depth or self._views)
        if (
            is_free
            and isinstance(new, Pending)
            and (old.shape, old.dtype) == (new.shape, new.dtype)
        ):
            self._array = new
            return True
        return False
