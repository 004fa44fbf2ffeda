"""Threads that take the pieces of a job from a board, in machine code.

A job is a C function of an address and a piece's number. Whoever posts it works on it too, and
waits only for pieces that another thread has begun, so a crew that is asleep, busy or gone costs
no more than its help. Waiting threads yield, which leaves their cores to others.
"""

import _thread
import ctypes
import functools
import importlib
import threading
from queue import SimpleQueue
from typing import Any

import numpy as np

from . import jit

MOST_PIECES = 63  # Each has a bit of one word.
_PATIENCE = 5000  # Yields before a thread goes to sleep: a few milliseconds.

# The board's words. OPEN has a bit for each piece that is not begun, and LEFT counts the undone.
_POST, _YIELD, _SIZE, _FUNCTION, _ARGUMENTS, _PIECES, _OPEN, _LEFT = range(0, 64, 8)

Team = tuple[int, int, int]
"""A board to post the job on, or 0 to do one piece of it; that piece; and how many there are."""

ALONE: Team = (0, 0, 1)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, address.type.as_pointer())


def _invoke(builder: Any, address: Any, args: list[Any]) -> None:
    ir = importlib.import_module("llvmlite.ir")
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(builder.inttoptr(address, kind.as_pointer()), args)


@jit.emitted("int64")
def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The word at a board and an offset."""
    return builder.load_atomic(_word(builder, builder.add(*args)), "seq_cst", 8)


def _atomic(operation: str) -> jit.Function:
    """A function that combines the word at an address with a value, and gives the old word."""

    def change(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(operation, _word(builder, args[0]), args[1], "seq_cst")

    return jit.emitted("int64")(change)


_write, _add, _mask = map(_atomic, ("xchg", "add", "and"))


@jit.emitted("void")
def call_c(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Call the C function at an address with a tuple of arguments."""
    values = [builder.extract_value(args[1], i) for i in range(len(signature.args[1]))]
    _invoke(builder, args[0], values)


@jit.emitted("range_state64_type")
def share(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """``share(team, n)`` is this call's part of ``range(n)``.

    It is for a loop whose first argument is the team. If that has a board, the loop is called again
    for each piece, and this call's part is empty. So the loop may neither allocate nor raise.
    """
    ir, loop = importlib.import_module("llvmlite.ir"), builder.function
    board, piece, pieces = (builder.extract_value(args[0], i) for i in range(3))
    word, frame = board.type, ir.LiteralStructType([arg.type for arg in loop.args])

    kind = ir.FunctionType(ir.VoidType(), [word, word])
    job = ir.Function(builder.module, kind, builder.module.get_unique_name("job"))
    job.linkage, inner = "internal", ir.IRBuilder(job.append_basic_block())
    stored = inner.load(inner.inttoptr(job.args[0], frame.as_pointer()))
    again = [inner.extract_value(stored, i) for i in range(len(loop.args))]
    again[2:4] = word(0), job.args[1]  # After Numba's places for a result and an exception.
    inner.call(loop, again)
    inner.ret_void()

    posts = builder.icmp_signed("!=", board, word(0))
    with builder.if_then(posts):
        memory = builder.alloca(frame)
        for i, arg in enumerate(loop.args):
            builder.store(arg, builder.gep(memory, [ir.IntType(32)(0), ir.IntType(32)(i)]))
        addresses = [builder.ptrtoint(each, word) for each in (job, memory)]
        _invoke(builder, builder.load(_word(builder, board)), [board, *addresses, pieces])
    n = builder.select(posts, word(0), args[1])
    ends = [builder.udiv(builder.mul(n, builder.add(piece, word(i))), pieces) for i in (0, 1)]
    part = context.make_helper(builder, signature.return_type)
    # The compiler sees that these are not negative, and drops the wrap-around tests of indices.
    part.start, part.stop = (builder.and_(end, word(2**62 - 1)) for end in ends)
    part.step = word(1)
    return part._getvalue()


@jit.inlined()
def _take(board: int, rank: int) -> None:
    """Each thread starts at a place of its own, whose memory it may still have in its cache."""
    pieces = _read(board, _PIECES)
    first = rank * pieces // max(_read(board, _SIZE), 1)
    for turn in range(first, first + pieces):
        piece = turn % pieces
        bit = 1 << piece
        if _read(board, _OPEN) & bit and _mask(board + _OPEN, ~bit) & bit:
            call_c(_read(board, _FUNCTION), (_read(board, _ARGUMENTS), piece))
            _add(board + _LEFT, -1)


def _post(board: int, function: int, arguments: int, pieces: int) -> None:
    _write(board + _FUNCTION, function)
    _write(board + _ARGUMENTS, arguments)
    _write(board + _PIECES, pieces)
    _write(board + _LEFT, pieces)
    _write(board + _OPEN, ~(-1 << pieces))
    _take(board, 0)
    while _read(board, _LEFT):
        call_c(_read(board, _YIELD), ())


def _serve(board: int, rank: int) -> None:
    waited = 0
    while waited < _PATIENCE and rank < _read(board, _SIZE):
        if _read(board, _OPEN):
            _take(board, rank)
            waited = 0
        else:
            call_c(_read(board, _YIELD), ())
            waited += 1


@functools.cache
def _machine_code() -> tuple[Any, jit.Function]:
    post = jit.build(_post, "void(int64, int64, int64, int64)", for_c=True)
    return post, jit.build(_serve, "void(int64, int64)")


def address_of(function: Any) -> int:
    """That of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Crew:
    """A board and its threads, which are started when they are first called.

    Like BLAS's, they are unknown to `threading`: a program may join all the threads that it lists.

    Attributes:
        board: Its address.
        busy: Whoever posts a job holds this.
    """

    def __init__(self) -> None:
        post, self._serve = _machine_code()
        self._words = np.zeros(8, np.int64)
        self._words[_POST // 8] = post.address
        self._words[_YIELD // 8] = address_of(ctypes.CDLL(None).sched_yield)
        self._bells: list[SimpleQueue[bool]] = []
        self._ended: SimpleQueue[None] = SimpleQueue()
        self.board, self.post, self.busy = self._words.ctypes.data, post.ctypes, threading.Lock()

    def call(self, size: int) -> None:
        """Wake so many threads, counting the caller's."""
        self._words[_SIZE // 8] = size
        while len(self._bells) < size - 1:
            bell: SimpleQueue[bool] = SimpleQueue()
            try:
                _thread.start_new_thread(self._work, (len(self._bells) + 1, bell))
            except RuntimeError:  # The system allows no more, or Python is shutting down.
                break
            self._bells.append(bell)
        for bell in self._bells[: size - 1]:
            if bell.empty():
                bell.put(True)

    def _work(self, rank: int, bell: SimpleQueue[bool]) -> None:
        try:
            while bell.get():
                self._serve(self.board, rank)
        finally:
            self._ended.put(None)

    def disband(self) -> None:
        """End the threads. A job in hand is finished by whoever posted it."""
        self._words[_SIZE // 8] = 0
        for bell in self._bells[:]:
            bell.put(False)
            self._ended.get()
