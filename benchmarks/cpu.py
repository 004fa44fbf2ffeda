"""Times training steps and a tiny op on the CPU beside PyTorch, and prints the table."""

import argparse
import sys

import numpy as np
import torch

import renomlike as rm

from .processes import Process, time_eager
from .report import figure, markdown, same_loss
from .timing import in_turns

SIZES = {"mlp": 128, "cnn": 128, "unet": 2, "gpt": 2, "lstm_cell": 64, "mixture": 10_000}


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
    return [1000 * time / (length + 1) for time in in_turns(steps, count=41)]


def row(name, peer, *ours):
    return [name, figure(peer), *(f"{figure(time)} (**{time / peer:.2f}**)" for time in ours)]


def step_row(name, size):
    given = name, "cpu", "--size", size
    sides = Process("peer", *given), Process("ours", *given), Process("ours", *given, "--no-numba")
    for side in sides:
        side.record("begin")
    time_eager(sides)
    for side in sides:
        side.close()
    if not same_loss([side.figures for side in sides], 1e-3):
        sys.exit(f"{name}: the losses differ: {[side.figures for side in sides]}")
    return row(f"{name} at size {size}, ms", *(side.figures["eager"] for side in sides))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SIZES))
    rows = [step_row(name, SIZES.get(name, 2)) for name in parser.parse_args().workloads]
    for length in 1, 20:
        ours, peer = tiny_ops(length)
        rows.append(row(f"Tiny op in a graph of {length + 1}, µs", peer, ours, ours))
    print(markdown(["Workload", "PyTorch", "With `fast`", "NumPy alone"], rows))


if __name__ == "__main__":
    main()
