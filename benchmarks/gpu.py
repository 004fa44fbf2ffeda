"""Times the reference workloads on the GPU beside PyTorch, and prints the table."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from .report import gpu_table, same_loss
from .workloads import WORKLOADS

PRECISIONS = ["tf32", "bfloat16"]
# A kernel choice made while other processes shared the GPU must not be kept for the timed run.
NO_TUNING_CACHE = {"TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


class Measurement:
    """One measurement in its own process, so that a crash does not hide the others."""

    def __init__(self, *arguments):
        self.process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.measure", *map(str, arguments), "--wait"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | NO_TUNING_CACHE,
        )
        self.result, self.done = {}, False

    def start_stage(self):
        print(file=self.process.stdin, flush=True)

    def await_stage(self):
        """A process that dies leaves an empty result."""
        reply = next((json.loads(line) for line in self.process.stdout if line[0] == "{"), None)
        self.done = reply is None or "done" in reply
        if reply is None or not self.done:
            self.result = reply or {}


def measure_all(groups, at_once=False):
    """Yield the results of each group of calls.

    All processes load side by side. Then one group is measured at a time, its members taking turns
    so that a change in the machine's load hits them alike.
    """
    groups = [[Measurement(*call) for call in group] for group in groups]
    everyone = [member for group in groups for member in group]
    try:
        for member in everyone:
            member.await_stage()
        for group in groups:
            while active := [member for member in group if not member.done]:
                for member in active:
                    member.start_stage()
                    if not at_once:
                        member.await_stage()
                for member in active if at_once else []:
                    member.await_stage()
            yield [member.result for member in group]
    finally:
        for member in everyone:
            member.process.kill()
        for member in everyone:
            member.process.wait()


def hardware():
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--compile", action="store_true", help="add torch.compile: takes minutes")
    parser.add_argument("--compiled", action="store_true", help="the same, if its cache is full")
    parser.add_argument("--profiles", type=Path, help="a folder for per-kernel profiles")
    parser.add_argument("--json", type=Path, help="save the figures here")
    arguments = parser.parse_args()

    rows = [f"{name} {kind}" for name in arguments.workloads for kind in arguments.precisions]
    results = {row: {} for row in rows}
    saved = {"hardware": hardware(), "results": results}

    def call(row, side):
        options = ["--mode", side] if "compile" in side else []
        if arguments.profiles and side != "precompile":
            options += ["--profile", arguments.profiles / f"{row.replace(' ', '-')}-{side}.txt"]
        return "ours" if side == "ours" else "peer", *row.split(), *options

    def run(groups, at_once=False):
        calls = [[call(*job) for job in group] for group in groups]
        for figures, group in zip(measure_all(calls, at_once), groups, strict=True):
            for result, (row, side) in zip(figures, group, strict=True):
                results[row][side] = result
            if arguments.json:
                arguments.json.write_text(json.dumps(saved, indent=1) + "\n")

    run([[(row, "ours"), (row, "peer")] for row in rows])
    # PyTorch's LSTM is one cuDNN call, which its compiler does not trace.
    compiled = [row for row in rows if not row.startswith("lstm")]
    if arguments.compile:
        run([[(row, "precompile") for row in compiled]], at_once=True)  # Fills its cache.
    if arguments.compile or arguments.compiled:
        run([[(row, "compile")] for row in compiled])

    print(saved["hardware"], gpu_table(results), sep="\n")
    failed = [row for row, sides in results.items() if not all(sides.values())]
    differing = [row for row, sides in results.items() if same_loss(row, sides) is False]
    if failed or differing:
        sys.exit(f"Failed: {failed}. Different losses: {differing}.")


if __name__ == "__main__":
    main()
