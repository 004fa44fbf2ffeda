"""Random programs give the right gradient, or complain with cause.

For a long run, set ``RENOMLIKE_PROGRAMS`` to the number of programs of each kind.
"""

import contextlib
import os

import pytest

import renomlike as rm
from renomlike.core import op

from .programs import Program

LONG = int(os.environ.get("RENOMLIKE_PROGRAMS", 0))


def check(first_seed, count, action, side=3):
    for seed in range(first_seed, first_seed + count):
        program = Program(seed, side)
        try:
            action(program)
        except Exception as error:
            error.add_note("\n".join(program.log))
            raise


@pytest.fixture
def count(device, float64):
    return LONG or (100 if device == "cpu" else 3)  # The GPU compiles kernels for each.


@pytest.mark.parametrize("strict", [False, True])
def test_programs(count, strict):
    with rm.strict() if strict else contextlib.nullcontext():
        check(10**6 * strict, count, lambda program: program.run(25))


def test_programs_whose_arrays_all_count_as_large(count, monkeypatch):
    for threshold in "_LARGE", "_SMALL", "_SHARED":
        monkeypatch.setattr(op, threshold, 0)
    check(2 * 10**6, count, lambda program: program.run(25))


@pytest.mark.skipif(not LONG, reason="it compiles many loops")
def test_programs_on_large_arrays(count):
    check(3 * 10**6, count // 20, lambda program: program.run(25), side=190)


def test_second_derivatives(count):
    check(4 * 10**6, count // 2, lambda program: program.second_order(6))
