"""Holding Ctrl-C back until the model is between two steps."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """Inside ``with``, a first Ctrl-C only sets ``pressed``. A second raises, unless ``locked``."""

    pressed = locked = _installed = False

    def __enter__(self) -> Self:
        self.pressed = self.locked = False
        # Only the main thread gets signals, and a program's own handler stays in charge.
        self._installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._installed:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def _handle(self, *details: Any) -> None:
        if self.pressed and not self.locked:
            raise KeyboardInterrupt
        self.pressed = True

    def __exit__(self, error: Any, *details: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.pressed and error is None:
            raise KeyboardInterrupt
