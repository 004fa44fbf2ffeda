"""Loading batches ahead of their use, on a thread or in processes."""

import contextlib
import gc
import multiprocessing
import pickle
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from ..base.signals import ENDING
from ..cpu import blas, jit, threads
from ..cuda import runtime
from . import randomness

Load = Callable[[int], Any]
_AHEAD = 2


def _steady_blas(holder: object) -> None:
    """A step on the CPU holds BLAS to one thread now and then. Its last bits depend on the number,
    so a loader's own products would differ from run to run if that changed beside them."""
    if not runtime.active and jit.available(threads.LOOP_GRAIN):
        blas.hold(holder)


def on_thread(load: Load, numbers: range) -> Generator[Any, None, None]:
    """``map(load, numbers)`` on a thread that ends with the iterator."""
    worker = ThreadPoolExecutor(1, "renomlike-batches")
    queued: deque[Future[Any]] = deque()
    try:
        _steady_blas(worker)
        for number in numbers:
            queued.append(worker.submit(load, number))
            if len(queued) > _AHEAD:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        blas.release(worker)
        worker.shutdown(cancel_futures=True)


def _portable(error: BaseException) -> BaseException:
    """The error with its traceback as a note, in a form that survives pickling."""
    trace = "".join(traceback.format_exception(error))
    try:
        twin = pickle.loads(pickle.dumps(error))
    except Exception:
        twin = RuntimeError(f"{type(error).__name__}: {error}")
    twin.add_note(f"It was raised in a worker process:\n{trace}")
    return twin


def _work(load: Load, numbers: range, seed: int, reader: Connection, writer: Connection) -> None:
    reader.close()  # So that writing fails once the parent is gone.
    gc.freeze()  # The parent's garbage may own GPU memory, which is not ours to free.
    for ending in ENDING:  # They reach the whole process group, and the parent has yet to save.
        signal.signal(ending, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its pool of threads does not survive a fork.
    _steady_blas(writer)
    with contextlib.suppress(BrokenPipeError):
        try:
            for number in numbers:
                randomness.seed(seed, number)
                writer.send((load(number), None))
        except BaseException as error:
            writer.send((None, _portable(error)))


def in_processes(load: Load, numbers: range, count: int, seed: int) -> Generator[Any, None, None]:
    """``map(load, numbers)`` in processes that take turns, and end with the iterator.

    Each call finds the global generators seeded from ``seed`` and its number.
    """
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers: list[tuple[Any, Connection]] = []

    def receive(number: int) -> Any:
        process, reader = workers[(number - numbers.start) % count]
        try:
            batch, error = reader.recv()
        except (EOFError, OSError):
            process.join()
            raise RuntimeError(
                f"batch: the worker process for batch {number + 1} ended with status "
                f"{process.exitcode}. -9 usually means that memory ran out, so try fewer workers; "
                "workers=0 shows a crash where it happens"
            ) from None
        if error is not None:
            raise error
        return batch

    received = on_thread(receive, numbers)
    try:
        for first in range(min(count, len(numbers))):
            reader, writer = context.Pipe(duplex=False)
            arguments = load, numbers[first::count], seed, reader, writer
            process = context.Process(target=_work, args=arguments, daemon=True)
            with writer:
                process.start()
            workers.append((process, reader))
        for _ in numbers:  # Not `yield from`: the thread can end only after the processes.
            yield next(received)
    finally:
        for process, _ in workers:
            process.kill()
        received.close()
        for process, reader in workers:
            process.join()
            reader.close()
