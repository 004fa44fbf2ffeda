"""One library on one workload, in a process of its own.

Each line of input names a method of `Subject`, and is answered by a line of JSON.
"""

import argparse
import gc
import importlib
import json
import sys
import time
from pathlib import Path

from . import timing
from .workloads import WORKLOADS


class Subject:
    def __init__(self, nn, workload, precision, size):
        nn.start(precision)
        self.nn, self.seconds, self.round = nn, 0.4 if precision == "cpu" else 0.05, None
        self.parts = workload.model(nn), workload.batch(size), workload.optimizer, precision

    def begin(self):
        """The first three steps, without dropout: the libraries draw different masks."""
        self.run, self.nn.use_dropout = self.nn.Run(*self.parts), False
        start = time.perf_counter()
        result = {"losses": [float(self.run.step())], "first_step": time.perf_counter() - start}
        result["losses"] += [float(self.run.step()) for _ in range(2)]
        self.nn.use_dropout = True
        return result | self.release()

    def eager(self):
        """One round. The libraries take turns, so that a change in load hits them alike."""
        self.round = self.round or timing.rounds(self.run.step, self.nn.wait, self.seconds)
        return {"eager": self.round()}

    def peak(self):
        return {"peak": self.run.peak_bytes()}

    def compile(self):
        self.run.compile()
        self.run.step()
        return self.release()

    def graph(self, profile=None):
        replay = self.run.captured()
        milliseconds = timing.milliseconds(replay, self.nn.wait, 3, self.seconds)
        if profile:
            write_profile(replay, self.nn.wait, profile)
        del replay
        return {"graph": milliseconds} | self.release()

    def release(self):
        gc.collect(1)
        self.nn.release()
        return {}


def write_profile(step, wait, path, steps=2):
    """Device time per kernel and step. PyTorch's profiler sees every kernel in the process."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        wait()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    totals = sorted(profile.key_averages(), key=lambda row: -row.device_time_total)
    lines = [
        f"{row.device_time_total / steps:10.1f} us {row.count / steps:6.1f}x  {row.key[:110]}"
        for row in totals
        if row.device_time_total
    ]
    lines += ["", "In order of launch:"]
    kernels.sort(key=lambda event: event.time_range.start)
    last = kernels[-(len(kernels) // steps) :]
    lines += [f"{event.device_time:10.1f} us  {event.name[:80]}" for event in last]
    Path(path).write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["ours", "peer", "jitted"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("precision", choices=["tf32", "bfloat16", "cpu"])
    parser.add_argument("--size", type=int, help="in place of the workload's batch size")
    parser.add_argument("--checkout", help="take renomlike from this folder")
    parser.add_argument("--no-numba", action="store_true")
    parser.add_argument("--profiler", action="store_true", help="load it before the device opens")
    arguments = parser.parse_args()

    if arguments.checkout:
        sys.path.insert(0, arguments.checkout)
    if arguments.profiler:
        importlib.import_module("torch")
    nn = importlib.import_module(f"{__package__}.{arguments.side}")
    if arguments.no_numba:
        nn.rm.config.set(use_numba=False)
    subject = Subject(nn, WORKLOADS[arguments.workload], arguments.precision, arguments.size)
    print("{}", flush=True)
    for line in sys.stdin:
        method, *details = json.loads(line)
        print(json.dumps(getattr(subject, method)(*details)), flush=True)


if __name__ == "__main__":
    main()
