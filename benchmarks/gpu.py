"""Times the reference workloads on the GPU beside PyTorch, and prints the table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .report import gpu_table, same_loss
from .workloads import WORKLOADS

PRECISIONS = ["tf32", "bfloat16"]
# A kernel choice made while other processes shared the GPU must not be kept for the timed run.
NO_TUNING_CACHE = {"TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0", "TORCHINDUCTOR_COMPILE_THREADS": "4"}


def measure(*arguments):
    """One measurement in its own process, so that a crash does not hide the others."""
    command = [sys.executable, "-m", f"{__package__}.measure", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | NO_TUNING_CACHE)
    if done.returncode:
        print(*arguments[:3], "failed:", done.stderr[-2500:], file=sys.stderr, flush=True)
        return {}
    return json.loads(done.stdout.splitlines()[-1])


def hardware():
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument(
        "--sides",
        nargs="+",
        default=["ours", "peer"],
        choices=["ours", "peer", "precompile", "compile"],
        help="compile takes minutes; precompile fills its cache first, all workloads at once",
    )
    parser.add_argument("--profiles", type=Path, help="a folder for per-kernel profiles")
    parser.add_argument("--json", type=Path, help="save the figures here")
    arguments = parser.parse_args()

    rows = [(name, precision) for name in arguments.workloads for precision in arguments.precisions]
    results = {" ".join(row): {side: {} for side in arguments.sides} for row in rows}
    saved, saving = {"hardware": hardware(), "results": results}, threading.Lock()
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(len(rows)) as pool:

        def run(side, row):
            options = [] if side == "precompile" else ["--lock", lock.name]
            if "compile" in side:
                options += ["--mode", side]
            if arguments.profiles and side != "precompile":
                options += ["--profile", arguments.profiles / f"{'-'.join(row)}-{side}.txt"]
            library = "ours" if side == "ours" else "peer"
            results[" ".join(row)][side] = measure(library, *row, *options)
            if arguments.json:
                with saving:
                    arguments.json.write_text(json.dumps(saved, indent=1) + "\n")

        for side in arguments.sides:
            list(pool.map(run, [side] * len(rows), rows))

    print(saved["hardware"], gpu_table(results), sep="\n")
    failed = [row for row, sides in results.items() if not all(sides.values())]
    differing = [row for row, sides in results.items() if same_loss(row, sides) is False]
    if failed or differing:
        sys.exit(f"Failed: {failed}. Different losses: {differing}.")


if __name__ == "__main__":
    main()
