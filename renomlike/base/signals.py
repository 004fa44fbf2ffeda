"""Holding signals back while code runs that cannot be interrupted safely."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

ENDING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
"""What Ctrl-C, a scheduler and a closed terminal send."""


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Run the handlers of the `ENDING` signals only when the result is called, or at the end."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in ENDING if in_main_thread}
    handlers = {int(number): handler for number, handler in found.items() if callable(handler)}
    pending: list[int] = []

    def handle() -> None:
        while pending:
            number = pending.pop(0)
            handlers[number](number, None)

    with contextlib.ExitStack() as restore:
        restore.callback(handle)
        for number, handler in handlers.items():
            restore.callback(signal.signal, number, handler)
            signal.signal(number, lambda number, frame: pending.append(number))
        yield handle
