"""The table of a run. With a saved run as its argument, it also draws the chart."""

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


def pair(sides, measure, against, unit=1):
    return [sides.get(side, {}).get(measure, math.nan) / unit for side in ("ours", against)]


def ratios(results, heading):
    return [a / b for a, b in (pair(sides, *COLUMNS[heading]) for sides in results.values())]


def figure(value):
    return "-" if math.isnan(value) else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def gpu_table(results):
    """Each cell is ours / PyTorch's, then the ratio."""
    rows = []
    for row, sides in results.items():
        pairs = [pair(sides, *column) for column in COLUMNS.values()]
        cells = [f"{figure(a)} / {figure(b)} (**{a / b:.2f}**)" for a, b in pairs]
        first = pair(sides, "first_step", "peer")
        third = [sides.get(side, {}).get("losses", [math.nan])[-1] for side in ("ours", "peer")]
        extra = " / ".join(f"{s:.1f}" for s in first), " / ".join(f"{x:.3f}" for x in third)
        rows.append([row, *(cell.replace(" (**nan**)", "") for cell in cells), *extra])
    means = [[r for r in ratios(results, heading) if not math.isnan(r)] for heading in COLUMNS]
    means = [f"**{statistics.geometric_mean(known):.2f}**" if known else "-" for known in means]
    rows.append(["Geometric mean", *means, "", ""])
    return markdown(["Workload", *COLUMNS, "First step, s", "Third loss"], rows)


def chart(results, path):
    import matplotlib.pyplot as plt

    fig, axes = plt.subplots(1, len(COLUMNS), figsize=(11, 4.4), sharey=True, layout="constrained")
    for ax, heading in zip(axes, COLUMNS, strict=True):
        values = ratios(results, heading)
        colours = ["tab:blue" if value <= 1 else "tab:red" for value in values]
        ax.bar_label(ax.barh(list(results), values, color=colours), fmt="%.2f", padding=2)
        ax.axvline(1, color="black", linewidth=1)
        ax.set(title=heading.split(",")[0], xlabel="renomlike / PyTorch", xlim=(0, 1.4))
    axes[0].invert_yaxis()
    fig.savefig(path, dpi=80)


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    print(saved["hardware"], gpu_table(saved["results"]), sep="\n")
    chart(saved["results"], Path(sys.argv[1]).with_suffix(".png"))
