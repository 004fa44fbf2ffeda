"""Measures one library on one workload, in a process of its own, and prints a line of JSON."""

import argparse
import importlib
import json
import sys
import time
from pathlib import Path

from .timing import milliseconds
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


def measure(nn, workload, model, arguments):
    run = nn.Run(workload, arguments.precision, model)
    if arguments.mode != "plain":
        run.compile()
    start = time.perf_counter()
    nn.use_dropout = arguments.mode != "plain"  # The two libraries draw different masks.
    result = {"losses": [float(run.step())], "first_step": time.perf_counter() - start}
    if arguments.mode == "precompile":
        return result
    result["losses"] += [float(run.step()) for _ in range(2)]
    nn.use_dropout = True
    if arguments.precision == "cpu":
        return result | {"eager": milliseconds(run.step, rounds=15, seconds=0.3)}
    if arguments.mode == "plain":
        result |= {"eager": milliseconds(run.step, run.wait), "peak": run.peak_bytes()}
    replay = run.captured()
    result["graph"] = milliseconds(replay, run.wait)
    if arguments.profile:
        write_profile(replay, run.wait, arguments.profile)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=["ours", "peer"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("precision", choices=["tf32", "bfloat16", "cpu"])
    parser.add_argument("--mode", choices=["plain", "precompile", "compile"], default="plain")
    parser.add_argument("--wait", action="store_true", help="measure on a line of input")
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
    if arguments.wait:
        print("ready", flush=True)
        input()
    result = measure(nn, workload, model, arguments)
    del model
    nn.release()
    print(json.dumps(result), flush=True)
    if arguments.wait:
        sys.stdin.read()  # Closing the device would disturb the next measurement.


if __name__ == "__main__":
    main()
