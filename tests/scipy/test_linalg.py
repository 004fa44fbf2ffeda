"""The forms of call that the op table does not have."""

import numpy as np

import renomlike as rm
from renomlike.scipy import linalg

from ..helpers import assert_close


def test_inv_reads_only_the_assumed_triangle():
    def total(a):
        return np.sum(linalg.inv(a, assume_a="upper triangular"))

    value, gradient = rm.value_and_grad(total)(np.array([[1.0, 3], [9, 1]]))
    assert_close(value, -1)
    assert_close(gradient, [[2, -1], [0, 2]])


def test_cho_solve_takes_a_list_of_nodes():
    found = rm.grad(lambda b: linalg.cho_solve((2 * np.eye(2), False), [b, 3 * b])[1])(1.0)
    assert_close(found, 0.75)
