"""The order in which einsum multiplies its operands."""

import numpy as np
import pytest

import renomlike as rm

from ...helpers import assert_close


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("pi,qj,ijkl,rk,sl->pqrs", [(12, 12), (12, 12), (12,) * 4, (12, 12), (12, 12)]),
        ("pqrs,ip,jq,kr,ls->ijkl", [(5,) * 4, (14, 5), (13, 5), (12, 5), (11, 5)]),
        ("oi,nij,jp->npo", [(7, 10), (30, 10, 11), (11, 6)]),
    ],
)
def test_a_chain_takes_about_as_few_multiplications_as_the_best_order(subscripts, shapes):
    arrays = [np.random.rand(*shape) for shape in shapes]
    with rm.profile() as profile:
        y = np.einsum(subscripts, *map(rm.Node, arrays))
    path, report = np.einsum_path(subscripts, *arrays, optimize=("optimal", 10**9))
    assert_close(y, np.einsum(subscripts, *arrays, optimize=path))
    least = float(report.split("Optimized FLOP count:")[1].split()[0])
    assert sum(entry.flops for entry in profile.entries) < 1.2 * least
