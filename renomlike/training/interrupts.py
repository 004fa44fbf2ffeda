"""Holding signals back until the model is between two steps."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from ..base.signals import ENDING

T = TypeVar("T")
_DEFAULTS = signal.SIG_DFL, signal.default_int_handler


class Interrupts:
    """Inside ``with``, a signal is only noted, and `deliver` gives it its usual effect.

    A process that is alone does not wait for that on a second Ctrl-C, or while it waits for data.

    Args:
        saving: Whether there is a run to save. Otherwise only Python's own Ctrl-C is held back.
        alone: Whether there are no other ranks to agree with.

    Attributes:
        received: The signal that is being held back, or 0.
        locked: Whether the weights are being changed, which nothing may interrupt.
    """

    def __init__(self, saving: bool, alone: bool) -> None:
        self._saving, self._alone, self._process = saving, alone, os.getpid()
        self._previous: dict[int, Any] = {}
        self.received, self.locked, self._waiting = 0, False, False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            for number in ENDING:
                handler = signal.getsignal(number)
                has_effect = handler not in (None, signal.SIG_IGN)
                if handler is signal.default_int_handler or (self._saving and has_effect):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # A loader's forked worker has nothing to save.
            signal.signal(number, self._previous[number])
            return signal.raise_signal(number)
        again = number == self.received == signal.SIGINT
        self.received = max(self.received, number)
        idle = self._waiting and self._previous[self.received] in _DEFAULTS
        if self._alone and not self.locked and (again or idle):
            self.deliver(self.received)

    def deliver(self, number: int) -> None:
        """Call the signal's own handler. If it would end the process, unwind first."""
        handler, self._waiting = self._previous.get(number, signal.SIG_DFL), False
        self.received = number if handler in _DEFAULTS else 0
        if handler is signal.SIG_DFL:
            raise SystemExit(128 + number)
        handler(number, None)

    def waiting_for(self, items: Iterator[T]) -> Iterator[T]:
        """The items, of which one may never come."""
        while True:
            self._waiting = True
            try:
                item = next(items)
            except StopIteration:
                return
            finally:
                self._waiting = False
            yield item

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        previous, self._previous = self._previous, {}
        for number, handler in previous.items():
            if signal.getsignal(number) == self._handle:  # The program may have set another.
                signal.signal(number, handler)
        kills = previous.get(self.received) is signal.SIG_DFL
        if kills:
            with contextlib.suppress(AttributeError, OSError, ValueError):  # The terminal is gone.
                if error is not None and not isinstance(error, SystemExit):
                    traceback.print_exception(error)
                sys.stdout.flush()
        if kills or (self.received and error is None):
            signal.raise_signal(self.received)
