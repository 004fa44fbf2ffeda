"""The table and the chart of a saved run: ``python -m benchmarks.report RUN.json``."""

import json
import math
import statistics
import sys
from pathlib import Path

from .workloads import WORKLOADS

PEERS = {"peer": "graph", "compiled": "compiled", "jitted": "JAX"}
# Heading: the measure, the sides whose best we are compared with, and the unit.
COLUMNS = {
    "Eager, ms": ("eager", ["peer"], 1),
    "Captured, ms": ("graph", list(PEERS), 1),
    "Peak memory, MiB": ("peak", ["peer"], 2**20),
    "First step, s": ("first_step", ["peer"], 1),
    "Eager, other checkout": ("eager", ["other"], 1),
    "Captured, other checkout": ("graph", ["other"], 1),
}


def same_loss(sides, tolerance):
    """Whether the first three steps gave every library the same losses."""
    steps = zip(*(side["losses"] for side in sides if "losses" in side), strict=True)
    return all(math.isclose(min(each), max(each), rel_tol=tolerance) for each in steps)


def compare(sides, heading):
    """Our figure, the best of the others' and whose that is, with None for what is missing."""
    measure, against, unit = COLUMNS[heading]
    known = {side: figures[measure] / unit for side, figures in sides.items() if measure in figures}
    best = min(known.keys() & against, key=known.get, default=None)
    return known.get("ours"), known.get(best), best


def ratios(results, heading):
    pairs = {name: compare(sides, heading)[:2] for name, sides in results.items()}
    return {name: pair[0] / pair[1] for name, pair in pairs.items() if all(pair)}


def figure(value):
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(sides, heading):
    ours, best, whose = compare(sides, heading)
    if not (ours and best):
        return figure(ours) if ours else "-"
    name = f" {PEERS[whose]}" if len(COLUMNS[heading][1]) > 1 else ""
    return f"{figure(ours)} / {figure(best)}{name} (**{ours / best:.2f}**)"


def _table(results, headings):
    rows = [[name, *(_cell(sides, each) for each in headings)] for name, sides in results.items()]
    columns = [ratios(results, heading).values() for heading in headings]
    for name, summary in ("Geometric mean", statistics.geometric_mean), ("Worst row", max):
        rows.append([name, *(f"**{summary(each):.2f}**" if each else "-" for each in columns)])
    return markdown(["Workload", *headings], rows)


def gpu_table(results):
    """Each cell is ours / the peer's, then the ratio. The late workloads stand apart."""
    headings = [each for each in COLUMNS if "other" not in each or ratios(results, each)]
    groups = (
        {name: sides for name, sides in results.items() if WORKLOADS[name].late == late}
        for late in (False, True)
    )
    return "\n\n".join(_table(group, headings) for group in groups if group)


def chart(results, path):
    import matplotlib.pyplot as plt

    fig, axes = plt.subplots(1, 3, figsize=(10, 6), sharey=True, layout="constrained")
    for ax, heading in zip(axes, COLUMNS, strict=False):
        values = ratios(results, heading)
        colours = ["tab:blue" if value <= 1 else "tab:red" for value in values.values()]
        bars = ax.barh(list(values), values.values(), color=colours)
        ax.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0})
        ax.axvline(1, color="black", linewidth=1)
        ax.set(title=heading.split(",")[0], xlabel="renomlike / the peer")
        ax.set_xlim(0, 1.25 * max(1, *values.values()))
    axes[0].invert_yaxis()
    fig.savefig(path, dpi=80)


if __name__ == "__main__":
    run = json.loads(Path(sys.argv[1]).read_text())
    print(run["hardware"], gpu_table(run["results"]), sep="\n")
    chart(run["results"], Path(sys.argv[1]).with_suffix(".png"))
