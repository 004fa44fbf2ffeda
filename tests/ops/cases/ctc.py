import itertools

import numpy as np

import renomlike as rm

from . import Case

TARGETS = np.array([[1, 2, 9], [2, 2, 9], [9, 9, 9]])
FRAMES, LENGTHS = [3, 4, 2], [2, 2, 0]
ones = np.ones


def by_all_paths(x):
    p = np.exp(x) / np.exp(x).sum(2, keepdims=True)
    totals = np.zeros(3)
    for n, frames in enumerate(FRAMES):
        for path in itertools.product(range(3), repeat=frames):
            if [c for c, _ in itertools.groupby(path) if c] == TARGETS[n, : LENGTHS[n]].tolist():
                totals[n] += p[n, range(frames), path].prod()
    return -np.log(totals)


def refused(pattern, *args, error=ValueError, **kwargs):
    return lambda: rm.ctc_loss(ones((1, 4, 3)), *args, **kwargs), error, pattern


CASES = [
    Case(
        lambda x: rm.ctc_loss(x, TARGETS, FRAMES, LENGTHS, reduction="none"),
        by_all_paths,
        [(3, 4, 3)],
        "ctc_loss",
        limits=True,
        errors=[
            refused(r"\(1, 4, 3\).*\(4, 1\).*batch first", ones((4, 1))),
            refused("holds 0.*blank", [[1, 0]]),
            refused("holds 3.*0 to 2", [[3]]),
            refused("holds -1.*target_lengths", [[1, -1]]),
            refused("input_lengths.*5", [[1]], [5], error=IndexError),
            refused(r"target_lengths is \(2,\)", [[1]], None, [1, 1]),
            refused("blank is 3", [[1]], blank=3),
            refused("'average'", [[1]], reduction="average"),
        ],
    )
]
