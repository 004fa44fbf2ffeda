"""Measures one library on one workload, in a process of its own, and prints a line of JSON."""

import argparse
import importlib
import json
import statistics
import sys
import time
from pathlib import Path

from . import timing
from .workloads import WORKLOADS


def write_profile(step, wait, path, steps=3):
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


def stages(nn, workload, model, arguments):
    """Yields the figures so far after each stage, so that two libraries can take turns."""
    run = nn.Run(workload, arguments.precision, model)
    if arguments.mode != "plain":
        run.compile()
    nn.use_dropout = arguments.mode != "plain"  # The two libraries draw different masks.
    start = time.perf_counter()
    result = {"losses": [float(run.step())], "first_step": time.perf_counter() - start}
    if arguments.mode == "precompile":
        yield result
        return
    result["losses"] += [float(run.step()) for _ in range(2)]
    nn.use_dropout = True
    if arguments.mode == "plain":
        on_cpu, rounds = arguments.precision == "cpu", []
        for time_of_round in timing.rounds(run.step, run.wait, 0.4 if on_cpu else 0.06):
            yield result
            rounds.append(time_of_round())
        result["eager"] = statistics.median(rounds)
        if on_cpu:
            yield result
            return
        result["peak"] = run.peak_bytes()
    replay = run.captured()
    result["graph"] = timing.milliseconds(replay, run.wait)
    if arguments.profile:
        write_profile(replay, run.wait, arguments.profile)
    del run, replay
    nn.release()
    yield result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["ours", "peer"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("precision", choices=["tf32", "bfloat16", "cpu"])
    parser.add_argument("--mode", choices=["plain", "precompile", "compile"], default="plain")
    parser.add_argument("--wait", action="store_true", help="run a stage per line of input")
    parser.add_argument("--profile", help="write the captured step's kernels to this file")
    parser.add_argument("--no-numba", action="store_true")
    arguments = parser.parse_args()

    nn = importlib.import_module(f"{__package__}.{arguments.side}")
    if arguments.no_numba:
        nn.rm.config.set(use_numba=False)
    if arguments.profile:
        importlib.import_module("torch")
    workload = WORKLOADS[arguments.workload]
    model = workload.model(nn)
    nn.start(arguments.precision)
    results = stages(nn, workload, model, arguments)
    if not arguments.wait:
        print(json.dumps([*results][-1]))
        return
    # One stage for each line of input. The process then idles, as closing the device would disturb
    # the next measurement.
    print("{}", flush=True)
    for _ in sys.stdin:
        print(json.dumps(next(results, {"done": True})), flush=True)


if __name__ == "__main__":
    main()
