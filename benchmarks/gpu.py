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

    def wait_until_ready(self):
        self.alive = "ready\n" in iter(self.process.stdout.readline, "")

    def start(self):
        if self.alive:
            print(file=self.process.stdin, flush=True)

    def result(self):
        return next((json.loads(line) for line in self.process.stdout if line[0] == "{"), {})


def measure_all(calls, at_once=False):
    """Yield each call's result. The processes load side by side, then are timed one at a time."""
    measurements = [Measurement(*call) for call in calls]
    try:
        for measurement in measurements:
            measurement.wait_until_ready()
        for measurement in measurements if at_once else []:
            measurement.start()
        for measurement in measurements:
            if not at_once:
                measurement.start()
            yield measurement.result()
    finally:
        for measurement in measurements:
            measurement.process.kill()
        for measurement in measurements:
            measurement.process.wait()


def hardware():
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--compile", action="store_true", help="add torch.compile: takes minutes")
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

    def run(jobs, at_once=False):
        calls = [call(*job) for job in jobs]
        for result, (row, side) in zip(measure_all(calls, at_once), jobs, strict=True):
            results[row][side] = result
            if arguments.json:
                arguments.json.write_text(json.dumps(saved, indent=1) + "\n")

    run([(row, side) for row in rows for side in ("ours", "peer")])
    if arguments.compile:
        # PyTorch's LSTM is one cuDNN call, which its compiler does not trace.
        compiled = [row for row in rows if not row.startswith("lstm")]
        run([(row, "precompile") for row in compiled], at_once=True)  # Fills the compiler's cache.
        run([(row, "compile") for row in compiled])

    print(saved["hardware"], gpu_table(results), sep="\n")
    failed = [row for row, sides in results.items() if not all(sides.values())]
    differing = [row for row, sides in results.items() if same_loss(row, sides) is False]
    if failed or differing:
        sys.exit(f"Failed: {failed}. Different losses: {differing}.")


if __name__ == "__main__":
    main()
