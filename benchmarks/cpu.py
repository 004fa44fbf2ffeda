"""Times mlp, cnn and a tiny op on the CPU beside PyTorch, and prints the table."""

import sys

import numpy as np
import torch

import renomlike as rm

from .gpu import measure_all
from .report import figure, markdown, same_loss
from .timing import milliseconds

TURNS = 41  # The libraries take turns, so that a change in the machine's load hits both.


def tiny_ops(length):
    """Microseconds per op for ``length`` products of 8 elements and a sum, forward and backward."""

    def chain(x, factor):
        for _ in range(length):
            x = x * factor
        return x.sum()

    values = np.ones(8, np.float32)
    a, b = rm.Variable(values), rm.Variable(values)
    p, q = (torch.tensor(values, requires_grad=True) for _ in range(2))
    steps = (lambda: chain(a, b).grad()), (lambda: torch.autograd.grad(chain(p, q), (p, q)))
    turns = [
        [1000 * milliseconds(step, count=1, seconds=0.02) / (length + 1) for step in steps]
        for _ in range(TURNS)
    ]
    return sorted(turns, key=lambda turn: turn[0] / turn[1])[TURNS // 2]  # The median ratio.


def row(name, ours, peer):
    return [name, figure(ours), figure(peer), f"**{ours / peer:.2f}**"]


def main():
    rows = []
    for name in ("mlp", "cnn"):
        calls = ("peer", name, "cpu"), ("ours", name, "cpu"), ("ours", name, "cpu", "--no-numba")
        ((peer, *ours),) = measure_all([calls])
        if not all(same_loss(f"{name} cpu", {"ours": side, "peer": peer}) for side in ours):
            sys.exit(f"{name}: the losses differ: {peer}, {ours}")
        peer, fast, plain = (result["eager"] for result in (peer, *ours))
        rows += [
            row(f"{name} with `fast`, ms", fast, peer),
            row(f"{name}, NumPy alone, ms", plain, peer),
        ]
    rows += [row(f"Tiny op in a graph of {n + 1}, µs", *tiny_ops(n)) for n in (1, 20)]
    print(markdown(["Workload", "renomlike", "PyTorch", "Ratio"], rows))


if __name__ == "__main__":
    main()
