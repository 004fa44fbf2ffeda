"""Time and peak memory of saving and loading, from a 100 MB to a 1 GB model.

    python -m benchmarks.files [--sizes 100 300 1000] [--folder DIR]

Each measurement has a process of its own, on the CPU. Memory is the rise of the peak resident size
during the call. A checkpoint holds Adam's state too, so its file is three times the model's size.
Saving includes the flush to disk; loading reads from the page cache into a model not yet built.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py  # noqa: F401  Its import is no part of a measurement.
import numpy as np

import renomlike as rm

JOBS = "save", "load", "save_checkpoint", "load_checkpoint"
WIDTH, LAYER_MB = 1581, 10


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(job: str, megabytes: int, path: str) -> None:
    count = megabytes // LAYER_MB
    model = rm.Sequential([rm.Dense(WIDTH, initializer=rm.Constant(1e-3)) for _ in range(count)])
    opt = rm.Adam()
    if job.startswith("save"):
        for layer in model:  # One at a time, so that no earlier peak hides the one to measure.
            with layer.train():
                loss = rm.sum(layer(np.ones((1, WIDTH))))
            loss.grad().update(opt if job == "save_checkpoint" else None)
    before, start = peak_mb(), time.perf_counter()
    if job.endswith("checkpoint"):
        getattr(rm, job)(path, model, opt)
    else:
        getattr(model, job)(path)
    print(f"{time.perf_counter() - start:.2f} s, {peak_mb() - before:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 300, 1000], help="in MB")
    parser.add_argument("--folder", help="where to write; it needs three times the largest size")
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        measure(args.job, args.sizes[0], str(Path(args.folder) / "run.h5"))
        return
    print("| Model |", " | ".join(f"`{job}`" for job in JOBS), "|\n" + "|---" * 5 + "|")
    for size in args.sizes:
        cells = []
        for pair in JOBS[:2], JOBS[2:]:
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                command = [
                    sys.executable,
                    "-m",
                    "benchmarks.files",
                    "--sizes",
                    str(size),
                    "--folder",
                    folder,
                ]
                for job in pair:
                    cells.append(subprocess.check_output([*command, "--job", job], text=True))
        print(f"| {size:,} MB |", " | ".join(cell.strip() for cell in cells), "|", flush=True)


if __name__ == "__main__":
    main()
