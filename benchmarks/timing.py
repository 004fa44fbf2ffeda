"""How every figure is timed."""

import functools
import statistics
import time

SPIN = 0.12  # Seconds for which the threads of OpenBLAS may hold the cores after a call.


def _per_call(step, wait, calls):
    step()  # The processor may have been idle.
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return 1000 * (time.perf_counter() - start) / calls


def rounds(step, wait, seconds):
    """Warms up, then gives a function that times one round of back-to-back calls, in ms a call."""
    calls = max(round(1000 * seconds / _per_call(step, wait, 2)), 3)
    return functools.partial(_per_call, step, wait, calls)


def milliseconds(step, wait=lambda: None, count=5, seconds=0.06):
    """The median wall time per call."""
    time_round = rounds(step, wait, seconds)
    return statistics.median(time_round() for _ in range(count))


def in_turns(steps, wait=lambda: None, count=5, seconds=0.02, rest=0.0):
    """`milliseconds` of several steps, which take turns so that a change in load hits all alike.

    A library's threads spin on after its turn, and hold cores. ``rest`` seconds let them stop.
    """

    def take_turn(time_round):
        time.sleep(rest)
        return time_round()

    timers = [rounds(step, wait, seconds) for step in steps]
    turns = [list(map(take_turn, timers)) for _ in range(count)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]
