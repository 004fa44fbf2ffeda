"""Matrices that several members of a stack share."""

import tracemalloc

import numpy as np
import pytest

import renomlike as rm
from renomlike.scipy import linalg

from ...helpers import assert_close

FUNCTIONS = {
    "left factor": lambda a, b: a @ b,
    "right factor": lambda a, b: b.mT @ a,
    "solve": np.linalg.solve,
    "solve_triangular": linalg.solve_triangular,
    "solve_banded": lambda a, b: linalg.solve_banded((1, 1), a[..., :3, :] + [[0], [9], [0]], b),
}
STACKS = [
    ((), (4,)),
    ((), (1,)),
    ((1,), (2, 3)),
    ((3,), (2, 3)),
    ((2, 1), (3,)),
    ((1, 2, 1), (3, 1, 2)),
    ((2,), (0, 2)),
]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("first", "second"), STACKS)
def test_sharing_gives_what_copies_give(device, name, first, second):
    function, stack = FUNCTIONS[name], np.broadcast_shapes(first, second)
    a, b = np.random.rand(*first, 5, 5) + 3 * np.eye(5), np.random.randn(*second, 5, 2)

    def shared(a, b):
        return np.sum(function(a, b) ** 3)

    def copied(a, b):
        return shared(*(np.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b)))

    def derivatives(f):
        value, slopes = rm.value_and_grad(f, (0, 1))(a, b)
        return value, *slopes, *rm.grad(lambda *x: np.sum(rm.grad(f)(*x) ** 2), (0, 1))(a, b)

    for actual, expected in zip(derivatives(shared), derivatives(copied), strict=True):
        assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("heads", [(), (2,)])
def test_a_shared_matrix_has_one_gradient_and_not_one_for_each_example(name, heads):
    a, b = np.zeros((*heads, 1, 1)) + np.eye(100), np.ones((100, *heads, 100, 1))
    gradient = rm.grad(lambda a: np.sum(rm.vmap(FUNCTIONS[name], (None, 0))(a, b)))
    gradient(a)
    tracemalloc.start()
    gradient(a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * a.nbytes
