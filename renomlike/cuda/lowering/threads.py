"""How the threads of a generated kernel divide its rows and their long reductions."""

from typing import NamedTuple

from ...expr.sizes import untraced
from ..runtime import compiler
from ..runtime.compiler import ceil_power, floor_power

_LEAST_THREADS, _MOST_THREADS = 256, 512
_MOST_RESIDENT = 2048  # Threads on a processor.
_CACHED = 64 << 20  # Bytes.
_RUN_IN_CACHE, _RUN_IN_MEMORY = 64, 256  # Bytes in a row that neighbouring threads should read.
_LONGEST_RUN = 256  # Of additions in one thread, which bounds the rounding error.
_WORK_FOR_A_THREAD = 640  # Statements, which take about as long as sharing a loop does.
_HELD = 64  # Bytes that the cache is sure to keep for each thread.
_LIGHT = 12  # Statements in a trip.
MOST_TILES = 4096
"""How many counters a launch may need for ``last_to_arrive``."""


class Geometry(NamedTuple):
    """How the threads divide the work.

    Attributes:
        across: How many neighbouring threads take neighbouring rows.
        members: The threads of a group.
        threads: The threads of a block.
        tiles: The blocks that cover the rows.
        shares: The blocks that share each row's loop.
    """

    across: int
    members: int
    threads: int
    tiles: int
    shares: int


class Load(NamedTuple):
    """What a kernel's threads have to do.

    Attributes:
        slots: The rows, counted in what one thread takes at once.
        side_by_side: How many of those are neighbours in memory.
        trips: The length of a row's loop, counted likewise.
        passes: The number of loops.
        work: The statements in a trip.
        streamed: The bytes that a trip reads of an array as large as the whole walk; 0 if all are
            small, as for all pairs of points.
        footprint: The bytes of those large arrays.
    """

    slots: int
    side_by_side: int
    trips: int
    passes: int
    work: int
    streamed: int
    footprint: int


@untraced
def divide(load: Load, processors: int) -> Geometry:
    """Few threads to a row, as joining their totals is dear, yet enough to keep the device busy.

    The constants were fitted to timings of all geometries of some 300 kernels on an H200.
    """
    slots, side_by_side, trips, passes, work, streamed, footprint = load
    least = min(max(_WORK_FOR_A_THREAD // work, 1), 4)  # Trips that are worth a thread.
    most = _LEAST_THREADS if least == passes == 1 else _MOST_THREADS
    if footprint > _CACHED:
        run, wanted = min(floor_power(_RUN_IN_MEMORY // streamed), 32), _MOST_RESIDENT
    elif streamed:
        run, wanted = min(floor_power(_RUN_IN_CACHE // streamed), 16), _MOST_RESIDENT // 4
    else:
        run, wanted = 16 if side_by_side > 1 else 2, _MOST_RESIDENT // 2
    across = min(ceil_power(side_by_side), run)
    members = min(floor_power(run // across), floor_power(trips // 2))
    if 0 < streamed <= 4 and members > 8 and trips < 4 * members:  # Narrow loads, short rows.
        members //= 2
    longest = _LONGEST_RUN if streamed else _LONGEST_RUN // 2
    if passes > 1 and streamed:  # A row must stay in the cache between passes.
        longest = max(2 * least, 4, _HELD // streamed)
    while members * across < most:
        resident = slots * members / processors
        is_worth_it = trips >= members * (least if resident >= _LEAST_THREADS else 1)
        if trips <= longest * members and not (resident < wanted and is_worth_it):
            break
        members *= 2
    may_share_loads = not streamed and across == 1 and slots >= 8 * processors
    if may_share_loads and members >= 32 and trips <= _LONGEST_RUN * most // 8:
        across, members = 8, min(members, most // 8)
    threads = max(_LEAST_THREADS, members * across)
    tiles, shares = compiler.blocks(slots, threads // members), 1
    if passes == 1 and tiles <= MOST_TILES:
        resident = (3 if work < _LIGHT else 2) * most  # As many threads as the registers allow.
        useful = trips // (least * members)
        filling = min(processors * resident // (tiles * threads), useful if useful > 2 else 1)
        shares = min(max(filling, trips // (_LONGEST_RUN * members), 1), 65535)
    return Geometry(across, members, threads, tiles, shares)
