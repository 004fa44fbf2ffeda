"""The table and the chart of saved runs: ``python -m benchmarks.report RUN.json [RUN.json ...]``.

Each comparison comes from the first run that has both of its sides.
"""

import json
import math
import statistics
import sys
from pathlib import Path

LOSS_TOLERANCE = {"tf32": 1e-2, "bfloat16": 3e-2, "cpu": 1e-3}
# Heading: the measure, PyTorch's side, and the unit.
COLUMNS = {
    "Eager, ms": ("eager", "peer", 1),
    "Captured / CUDA graph, ms": ("graph", "peer", 1),
    "Captured / compiled, ms": ("graph", "compile", 1),
    "Peak memory, MiB": ("peak", "peer", 2**20),
}


def same_loss(row, sides):
    """Whether the first three steps gave both libraries the same losses; None if one is missing."""
    if not (sides.get("ours") and sides.get("peer")):
        return None
    pairs = zip(sides["ours"]["losses"], sides["peer"]["losses"], strict=True)
    return all(math.isclose(a, b, rel_tol=LOSS_TOLERANCE[row.split()[1]]) for a, b in pairs)


def pair(runs, row, measure, against="peer"):
    """Our figure and PyTorch's from one run, or None."""
    for results in runs:
        both = [results.get(row, {}).get(side, {}).get(measure) for side in ("ours", against)]
        if None not in both:
            return both
    return None


def ratios(runs, heading):
    pairs = {row: pair(runs, row, *COLUMNS[heading][:2]) for row in runs[0]}
    return {row: both[0] / both[1] for row, both in pairs.items() if both}


def figure(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def gpu_table(*runs):
    """Each cell is ours / PyTorch's, then the ratio."""

    def cell(both, show):
        return show(*both) if both else "-"

    def compared(unit):
        return lambda a, b: f"{figure(a / unit)} / {figure(b / unit)} (**{a / b:.2f}**)"

    rows = [
        [
            row,
            *(cell(pair(runs, row, *how), compared(unit)) for *how, unit in COLUMNS.values()),
            cell(pair(runs, row, "first_step"), "{:.1f} / {:.1f}".format),
            cell(pair(runs, row, "losses"), lambda a, b: f"{a[-1]:.3f} / {b[-1]:.3f}"),
        ]
        for row in runs[0]
    ]
    known = [ratios(runs, heading).values() for heading in COLUMNS]
    means = [f"**{statistics.geometric_mean(values):.2f}**" if values else "-" for values in known]
    rows.append(["Geometric mean", *means, "", ""])
    return markdown(["Workload", *COLUMNS, "First step, s", "Third loss"], rows)


def chart(runs, path):
    import matplotlib.pyplot as plt

    fig, axes = plt.subplots(1, len(COLUMNS), figsize=(11, 4.4), sharey=True, layout="constrained")
    for ax, heading in zip(axes, COLUMNS, strict=True):
        values = ratios(runs, heading)
        colours = ["tab:blue" if value <= 1 else "tab:red" for value in values.values()]
        bars = ax.barh(list(values), values.values(), color=colours)
        ax.bar_label(bars, fmt="%.2f", padding=3, bbox={"color": "white", "pad": 0})
        ax.axvline(1, color="black", linewidth=1)
        ax.set(title=heading.split(",")[0], xlabel="renomlike / PyTorch", xlim=(0, 1.5))
    axes[0].invert_yaxis()
    fig.savefig(path, dpi=80)


if __name__ == "__main__":
    saved = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    runs = [run["results"] for run in saved]
    print(*{run["hardware"] for run in saved}, gpu_table(*runs), sep="\n")
    chart(runs, Path(sys.argv[1]).with_suffix(".png"))
