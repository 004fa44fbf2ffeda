"""How every figure is timed."""

import statistics
import time


def rounds(step, wait, seconds, count=11):
    """Warms up, then gives functions that each time one round of back-to-back calls, in ms."""

    def per_call(calls):
        step()  # The processor may have been idle.
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        return 1000 * (time.perf_counter() - start) / calls

    per_call(3)
    calls = max(round(1000 * seconds / per_call(2)), 3)
    return [lambda: per_call(calls)] * count


def milliseconds(step, wait=lambda: None, count=5, seconds=0.06):
    """The median wall time per call."""
    return statistics.median(
        time_of_round() for time_of_round in rounds(step, wait, seconds, count)
    )
