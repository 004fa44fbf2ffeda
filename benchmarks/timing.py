"""How every figure is timed."""

import statistics
import time


def milliseconds(step, wait=lambda: None, rounds=7, seconds=0.06):
    """The median, over several rounds of back-to-back calls, of the wall time per call."""

    def per_call(count):
        wait()
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return (time.perf_counter() - start) / count

    per_call(3)
    count = max(round(seconds / per_call(2)), 3)
    return 1000 * statistics.median(per_call(count) for _ in range(rounds))
