"""Times eager steps on the GPU whose batch size never repeats, beside PyTorch."""

import argparse
import statistics
import time

import numpy as np

from . import ours, peer
from .report import figure, markdown
from .workloads import WORKLOADS

# The sizes run from these to twice as much, as in batches of graphs, points or rays.
SIZES = {
    "graph_network": 4000,
    "recommender": 2000,
    "ranking": 500,
    "bodies": 1000,
    "burgers": 4000,
    "mixture": 20_000,
    "radiance": 1000,
    "flow": 4000,
}
EARLY = 60


def step_time(nn, run, batch):
    run.batch = [*map(nn.place, batch)]
    nn.wait()
    start = time.perf_counter()
    run.step()
    nn.wait()
    return 1000 * (time.perf_counter() - start)


def row(name, steps):
    workload, least = WORKLOADS[name], SIZES[name]
    given = [], workload.optimizer, workload.precision
    sides = [(nn, nn.Run(workload.model(nn), *given)) for nn in (ours, peer)]
    sizes = least + np.random.default_rng(0).permutation(least)[: EARLY + steps]
    batches = map(workload.batch, [*sizes.tolist(), *[least] * steps])
    times = [[step_time(*side, batch) for side in sides] for batch in batches]
    cells = [name]
    for part in times[EARLY:-steps], times[-steps:]:
        a, b = map(statistics.median, zip(*part, strict=True))
        cells.append(f"{figure(a)} / {figure(b)} (**{a / b:.2f}**)")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SIZES))
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    for nn in ours, peer:
        nn.start("tf32")
    rows = [row(name, arguments.steps) for name in arguments.workloads]
    print(markdown(["Workload", "A new size in each step, ms", "One size, ms"], rows))


if __name__ == "__main__":
    main()
