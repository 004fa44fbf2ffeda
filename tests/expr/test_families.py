"""A plan that comes from a tape is the one that planning afresh gives."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from renomlike.cuda import runtime
from renomlike.cuda.lowering import launch
from renomlike.cuda.lowering.pending import Pending, Trace, moved
from renomlike.cuda.runtime import compiler
from renomlike.expr import graph
from renomlike.expr.families import for_any_sizes
from renomlike.expr.sizes import Tape, gcd, untraced

from .test_schedule import FLOAT32, array, each


def arithmetic(numbers):
    a, b = numbers
    tiles = -(-a // gcd(b, 4)) if a * 1.5 > b else abs(b - 2 * a).bit_length()
    return [math.prod((a, b, 3)), (max(a, b) % 64, tiles), untraced(divmod)(a, b), f"{a % 3}"]


@given(*[st.lists(st.integers(10, 400), min_size=2, max_size=2, unique=True)] * 2)
def test_a_tape_gives_the_functions_result_or_none(first, second):
    tape = Tape(arithmetic, first, {0, 1})
    assert tape(first) == arithmetic(first)
    assert tape(second) in (None, arithmetic(second))


def test_a_tape_holds_for_numbers_that_take_its_path():
    tape = Tape(arithmetic, [3000, 104], {0, 1})
    assert tape([1203, 88]) == arithmetic([1203, 88])
    assert tape([1203, 90]) is tape([1204, 88]) is tape([30, 88]) is None


@pytest.mark.parametrize(
    "name", "add sub mul truediv floordiv mod divmod pow lshift rshift and or xor lt ge ne".split()
)
def test_a_size_has_the_operators_of_an_int(name):
    function = getattr(operator, f"__{name}__", divmod)

    def results(n):
        return [function(*pair) for pair in itertools.permutations((*n, 3), 2)], round(n[0] / 7)

    assert Tape(results, [40, 12], {0, 1})([40, 12]) == results([40, 12])


@pytest.mark.parametrize("use", [range, str, float, np.zeros, lambda n: [0] * n])
def test_a_size_that_is_taken_as_a_plain_number_is_fixed(use):
    tape = Tape(lambda numbers: [np.size(use(numbers[0])), numbers[1] * 2], [20, 30], {0, 1})
    assert tape([20, 50])[1] == 100
    assert tape([21, 50]) is None


def expression(seed, rows, columns):
    """Its structure depends on the seed alone."""
    rng = np.random.default_rng(seed)
    x = array(*[(rows, columns, 3), (rows, 64), (4, rows, columns), (rows,)][seed % 4])
    earlier = [x]
    for _ in range(6):
        axis, shape = int(rng.integers(x.ndim)), x.shape
        before, kept = (slice(None),) * axis, (*shape[:axis], 1, *shape[axis + 1 :])
        total = Pending(graph.reduction("sum", (axis,)), (x,), kept, FLOAT32)
        longer = (*shape[:axis], shape[axis] + 2, *shape[axis + 1 :])
        inside = graph.sliced(longer, (*before, slice(1, -1)))
        shifts = tuple(3 * (a == axis) for a in range(x.ndim))
        x = [
            each(np.tanh, x),
            each(np.multiply, x, next(y for y in earlier if y.shape == shape)),
            each(np.subtract, x, total),
            total,
            x[(*before, slice(None, None, -2))],
            x.transpose(tuple(rng.permutation(x.ndim).tolist())),
            moved(x, graph.reshaped(shape, (-1, shape[-1]))),
            each(np.add, x, moved(x, graph.rolled(shape, shifts))),
            Pending(graph.Place((inside,), False), (x,), longer, FLOAT32),
        ][rng.integers(9)]
        earlier.append(x)
    trace = Trace()
    results = trace.add((each(np.exp, x),), True)
    return tuple(trace.terms), results, None


def described(steps, count):
    nodes = list(range(count))
    return [
        (
            [getattr(step.launch, name) for name in launch.Launch.__slots__],
            [(n, vars(form)) for n, form in step.outputs],
            (step.bytes, step.done, step.operands(nodes)),
        )
        for step in steps
    ]


@pytest.fixture
def without_a_device(monkeypatch):
    monkeypatch.setattr(compiler, "get", lambda *text: text)
    monkeypatch.setattr(compiler, "by_value", list)
    monkeypatch.setattr(runtime, "multiprocessors", lambda: 132)
    monkeypatch.setattr(launch, "_launch", launch._launch.__wrapped__)


@pytest.mark.parametrize("seed", range(16))
def test_plans_for_new_sizes_are_the_same_and_seldom_made_afresh(seed, without_a_device):
    calls, rng = [], np.random.default_rng(seed)
    plan = for_any_sizes(lambda *given: calls.append(1) or launch._steps(*given), 0)
    for turn in range(60):
        low, high, unit = (1, 40, 1) if turn >= 45 else (160, 190, 8)
        given = expression(seed, *(unit * rng.integers(low, high, 2)).tolist())
        count = len(given[0])
        assert described(plan(*given), count) == described(launch._steps(*given), count)
        if turn == 44:
            assert len(calls) <= 22
