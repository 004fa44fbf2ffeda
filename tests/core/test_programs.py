"""Random programs give the right gradient, or complain with cause.

For a long run: ``pytest tests/core/test_programs.py --hypothesis-profile=long``.
"""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import renomlike as rm
from renomlike.core import op

from .programs import Program

COUNT = settings().max_examples
SEEDS = st.integers(0, 2**32)


@pytest.fixture
def for_programs(device, float64):
    """Runs an action on many programs; on fewer on the GPU, which compiles kernels for each."""

    def run(action, count=2 * COUNT, side=3):
        @settings(max_examples=count if device == "cpu" else max(count // 25, 1))
        @given(SEEDS)
        def check(seed):
            program = Program(seed, side)
            try:
                action(program)
            except Exception as error:
                error.add_note("\n".join(program.log))
                raise

        check()

    return run


@pytest.mark.parametrize("mode", [contextlib.nullcontext, rm.strict])
def test_programs(for_programs, mode):
    with mode():
        for_programs(lambda program: program.run(25))


def test_programs_whose_arrays_all_count_as_large(for_programs, monkeypatch):
    for threshold in "LARGE", "_SMALL", "_SHARED":
        monkeypatch.setattr(op, threshold, 0)
    for_programs(lambda program: program.run(30))


def test_programs_on_large_arrays(for_programs, device):
    if device == "cpu" and COUNT < 1000:
        pytest.skip("it compiles many loops, so only long runs have it")
    for_programs(lambda program: program.run(25), COUNT // 20, side=190)


def test_second_derivatives(for_programs):
    for_programs(lambda program: program.second_order(6), COUNT)


@pytest.mark.parametrize("device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_captured_equals_eager(for_programs):
    for_programs(lambda program: program.captured(6), COUNT)


@pytest.mark.parametrize("device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_programs_without_fusion(for_programs):
    with rm.config.using(fusion=False):
        for_programs(lambda program: program.run(25), COUNT)
