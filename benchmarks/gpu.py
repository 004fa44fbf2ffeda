"""Times the workloads on the GPU beside PyTorch and JAX, and prints the table."""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .processes import Process, time_eager
from .report import gpu_table, same_loss
from .workloads import WORKLOADS

# PyTorch's compiler does not trace its LSTM, which is one cuDNN call, and fails on ``1j * x``.
UNTRACED = ["lstm", "fourier_operator", "vorticity"]


def hardware():
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.strip()


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--precision", choices=["tf32", "bfloat16"], help="for every workload")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--compile", action="store_true", help="add torch.compile: takes minutes")
    parser.add_argument("--warm", action="store_true", help="fill renomlike's disk caches first")
    parser.add_argument("--against", help="also time the renomlike in this folder")
    parser.add_argument("--together", type=int, default=7, help="how many workloads are loaded")
    parser.add_argument("--jobs", type=int, default=1, help="how many first steps run at once")
    parser.add_argument("--profiles", type=Path, help="a folder for per-kernel profiles")
    parser.add_argument("--json", type=Path, help="save the figures here")
    return parser.parse_args()


def start(name, arguments):
    """The processes of one workload, by side."""
    workload = WORKLOADS[name]
    given = name, arguments.precision or workload.precision
    sides = {"ours": Process("ours", *given, *["--profiler"] * bool(arguments.profiles))}
    if arguments.against:
        sides["other"] = Process("ours", *given, "--checkout", arguments.against)
    if not arguments.alone:
        sides["peer"] = Process("peer", *given)
    if not arguments.alone and workload.plain:
        sides["jitted"] = Process("jitted", *given)
    return sides


def side_by_side(stage, function, items, jobs):
    print(time.strftime("%X"), stage, file=sys.stderr, flush=True)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(function, items))


class Benchmark:
    """The stages of a run, and the figures so far."""

    def __init__(self, arguments):
        self.arguments, self.hardware = arguments, hardware()
        self.results = {name: {} for name in arguments.workloads}
        self.peers = {}  # Those that wait to be compiled.

    def warm(self, name):
        process = Process("ours", name, self.arguments.precision or WORKLOADS[name].precision)
        self.results[name]["cold"] = process.ask("begin")
        process.close()

    def graph(self, name, side, process):
        folder = self.arguments.profiles if side in ("ours", "compiled") else None
        figures = process.ask("graph", folder and str(folder / f"{name}-{side}.txt"))
        self.results[name].setdefault(side, {}).update(figures)
        if self.arguments.json:
            saved = {"hardware": self.hardware, "results": self.results}
            self.arguments.json.write_text(json.dumps(saved, indent=1) + "\n")

    def measure(self, name, sides):
        self.results[name] |= {side: process.figures for side, process in sides.items()}
        eager = [process for side, process in sides.items() if side != "jitted"]
        time_eager(eager)
        for process in eager:
            process.record("peak")
        for side, process in sides.items():
            self.graph(name, side, process)

    def time_together(self, names):
        rows = {name: start(name, self.arguments) for name in names}
        everyone = [process for sides in rows.values() for process in sides.values()]
        side_by_side("Loading", Process.load, everyone, 1)
        side_by_side("First steps", lambda p: p.record("begin"), everyone, self.arguments.jobs)
        side_by_side("Timing", lambda name: self.measure(name, rows[name]), rows, 1)
        if self.arguments.compile:
            self.peers |= {name: rows[name]["peer"] for name in names if name not in UNTRACED}
        side_by_side("Closing", Process.close, {*everyone} - {*self.peers.values()}, len(everyone))

    def time_compiled(self):
        peers = self.peers
        side_by_side("Compiling", lambda p: p.ask("compile"), peers.values(), os.cpu_count())
        side_by_side("Timing", lambda name: self.graph(name, "compiled", peers[name]), peers, 1)
        side_by_side("Closing", Process.close, peers.values(), os.cpu_count())


def main():
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    arguments = options()
    benchmark, names = Benchmark(arguments), arguments.workloads
    if arguments.warm:
        side_by_side("Filling the caches", benchmark.warm, names, os.cpu_count())
    for first in range(0, len(names), arguments.together):
        benchmark.time_together(names[first : first + arguments.together])
    if arguments.compile:
        benchmark.time_compiled()

    results = benchmark.results
    print(benchmark.hardware, gpu_table(results), sep="\n")
    failed = [
        f"{name} {side}"
        for name, sides in results.items()
        for side, figures in sides.items()
        if side != "cold" and "graph" not in figures
    ]
    differing = [name for name, sides in results.items() if not same_loss(sides.values(), 3e-2)]
    if failed or differing:
        sys.exit(f"Failed: {failed}. Different losses: {differing}.")


if __name__ == "__main__":
    main()
