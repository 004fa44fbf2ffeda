"""The index arithmetic of a captured step fuses, and is NumPy's to the last bit."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import renomlike as rm

from ..helpers import assert_close, record_launches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

NUMBERS = 0, 1, -1, 7, -5, 2**24 + 1, -(2**31), 2654435761, 2**62 + 3, -(2**63)
PAIRED = "add subtract multiply floor_divide remainder minimum maximum bitwise_and bitwise_xor"
PAIRED += " left_shift right_shift"
UFUNCS = [getattr(np, name) for name in PAIRED.split()]
TABLE = np.arange(-3, 3, dtype=np.int16)


def same_as_numpy(step, *makers):
    captured = rm.capture(step)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        given = [make(rng) for make in makers]
        with np.errstate(all="ignore"):
            expected = step(*[x.copy() for x in given])
        for found, wanted in zip(captured(*given), expected, strict=True):
            assert_array_equal(found.new_array(), wanted, strict=True)
    assert captured._captured.misses == 0


def points(rng):
    return (20 * rng.standard_normal((5, 6))).astype(np.float32)


def integers(rng):
    return rng.choice([*NUMBERS, *range(-9, 9)], (5, 6))


FORMS = (
    lambda ufunc, a, b, number: ufunc(a, b),
    lambda ufunc, a, b, number: ufunc(a, number),
    lambda ufunc, a, b, number: ufunc(number, a[::-1]),
    lambda ufunc, a, b, number: ufunc(a[:, :1], TABLE),
    lambda ufunc, a, b, number: np.where((a >= number) & ~(b < a) | (b == 0), -a, abs(b)),
    lambda ufunc, a, b, number: np.clip(~a, -4, b.T.reshape(5, -1)),
    lambda ufunc, a, b, number: a.astype(np.int32) + (b != number),
)


def program(seed):
    choices = np.random.default_rng(seed).integers(1 << 20, size=(8, 4)).tolist()

    def step(x, ids):
        values = [np.floor(x).astype(int), (x / 4).astype(np.int32), ids]
        for form, i, j, k in choices:
            a, b = values[-1 - i % 3], values[j % len(values)]
            number = NUMBERS[j % (7 if a.dtype == np.int32 else 10)]
            values.append(FORMS[form % 7](UFUNCS[k % len(UFUNCS)], a, b, number))
        return [*values[-3:], values[-1] > values[-2]]

    return step


@pytest.mark.parametrize("seed", range(24))
def test_random_arithmetic(seed):
    same_as_numpy(program(seed), points, integers)


def test_coordinates_and_flat_positions():
    def step(x, ids):
        cells = x[:, :3].astype(np.int32)
        flat = np.ravel_multi_index(tuple(cells.T), (4, 50, 7), ("wrap", "clip", "wrap"))
        by_columns = np.ravel_multi_index((ids % 5, [2], 1), (5, 3, 2), order="F")
        inside = ((cells >= -15) & (cells < 20)).all(-1), np.any(cells > 25, 0), (ids > 0).sum(1)
        sums = np.sum(cells**2 * np.array([2**20, 8, 1], np.int32), axis=1), ids.sum(0)
        picks = [np.take(x, ids % 99 - 9, mode=mode).astype(int) for mode in ("clip", "wrap")]
        back = *np.unravel_index(flat, (4, 50, 7)), *np.unravel_index(x.argmax(), x.shape, "F")
        return flat, by_columns, *inside, *sums, *picks, *back

    same_as_numpy(step, points, integers)


def test_a_flat_position_is_checked():
    step = rm.capture(lambda ids: np.unravel_index(ids, (2, 3)))
    with pytest.raises(IndexError, match="index 6, .* size 6"):
        step(np.array([5, 6]))[0].new_array()


def test_writes_reach_views_and_leave_earlier_results_alone():
    def step(x, ids):
        both = x.astype(int) + 1
        first, flat, before = both[:, 0], both.T.reshape(-1), both * 2
        twin, other = copy.deepcopy(before), ids - 1
        both += 5
        first[1:] = 0
        earlier = other % 3
        other *= both
        other -= 1
        last = other + both
        floats = (both > 3).astype(np.float32)
        same = floats.astype(np.float32)
        floats[0] = 5
        both[0] = 9
        return both, first, flat, before, twin, earlier, other, last, floats, same

    same_as_numpy(step, points, integers)


def test_a_result_is_row_major_and_views_go_to_any_depth():
    def step(x, ids):
        square, rest = ids[:, :5].T + ids[:, 1:], x.astype(int)
        square.reshape(-1)[::6] = 0
        for _ in range(1100):
            rest = rest[::-1].T
        return square, rest

    same_as_numpy(step, points, integers)


def test_a_value_that_the_first_call_keeps_is_computed_by_it():
    kept = []

    @rm.capture
    def step(ids):
        if not kept:
            kept.append((ids + 1)[::-1])
        return ids * kept[0]

    for n in range(6):
        found = step(np.arange(4) + n)
        assert_array_equal(found.new_array(), (np.arange(4) + n) * [4, 3, 2, 1])


def sampled(image, places):
    corner = np.floor(places).astype(int)
    (i, j), (u, v) = corner.T, (places - corner).T
    inside = (j >= 0) & (j < 30)
    i, j = i % 20, np.clip(j, 0, 28)
    left = (1 - u) * image[i - 1, j] + u * image[i, j]
    return np.where(inside, (1 - v) * left + v * image[i, j + 1], 0)


def test_interpolation_by_hand_is_one_kernel(monkeypatch):
    image, places = np.random.randn(20, 30), np.random.uniform(-5, 35, (500, 2))
    step, table = rm.capture(sampled), rm.constant(image)
    launches = record_launches(monkeypatch)
    assert_close(step(table, places), sampled(image, places), 1e-4)
    assert len(launches) == 1


def test_its_gradients():
    image, places = np.random.randn(20, 30), np.random.uniform(-5, 35, (500, 2))
    slopes = rm.grad(lambda *given: np.sum(sampled(*given) ** 2), (0, 1))
    with rm.cuda.disable_cuda():
        expected = slopes(image, places)
    step = rm.capture(slopes)
    for _ in range(3):
        for found, wanted in zip(step(image, places), expected, strict=True):
            assert_close(found, wanted, 1e-4)


@pytest.mark.parametrize(("bad", "told"), [(30.5, "30"), (-31.5, "-31")])
def test_a_bad_index_is_reported_for_its_own_axis(bad, told):
    step = rm.capture(lambda table, x: table[x.astype(int) % 20, x.astype(int)])
    table = np.ones((20, 30))
    for _ in range(3):
        step(table, np.array([1.0, -30.0]))
    with pytest.raises(IndexError, match=f"index {told}, .* size 30"):
        step(table, np.array([1.0, bad])).as_ndarray()
