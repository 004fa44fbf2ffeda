"""Holding signals back while code runs that cannot be interrupted safely."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Run Python's handlers of Ctrl-C and SIGTERM only when the result is called, or at the end."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in numbers if in_main_thread}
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
