"""Booleans and integers in a captured step behave as NumPy's do, though they are on the device."""

import contextlib
import operator
import warnings

import numpy as np
import pytest
import scipy.special
import scipy.stats  # An import inside a step delays its graph by one call.

import renomlike as rm
from renomlike.scipy import stats

from ..helpers import assert_close

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def replays_as_numpy(function):
    step, rng = rm.capture(function), np.random.default_rng(0)
    for _ in range(3):
        x, ids = rng.normal(size=(4, 3)).astype(np.float32), rng.integers(0, 3, (4, 3))
        found, expected = (np.asarray(rm.to_value(f(x, ids)), float) for f in (step, function))
        assert_close(found, expected)
    assert step._captured.misses == 0


ROW_MASKS = {
    "slice": lambda x, ids: (x > 0)[:, 0],
    "moves": lambda x, ids: (x > 0).T.reshape(-1)[4:8],
    "gather": lambda x, ids: (x > 0)[np.arange(4), ids[:, 0]],
    "product": lambda x, ids: (x[:, 0] > 0) * (ids[:, 0] > 0),
    "sum": lambda x, ids: (x[:, 0] > 0) + (x[:, 1] > 0),
    "matrix product": lambda x, ids: (x > 0) @ (x[0] > -1),
    "dot": lambda x, ids: np.dot(x > 0, x[0] > -1),
    "max": lambda x, ids: (x > 1).max(1),
    "join": lambda x, ids: np.concatenate([x[0] > 0, np.ones(1, bool)]),
    "pad": lambda x, ids: np.pad(x[0] > 0, (1, 0)).copy(),
    "running max": lambda x, ids: np.maximum.accumulate(x[:, 0] > 1),
    "triangle": lambda x, ids: np.tril(x > 0)[:, 1],
    "append": lambda x, ids: np.append(x[0] > 0, True),
    "sort": lambda x, ids: np.sort(x[:, 0] > 0),
    "vecdot": lambda x, ids: np.vecdot(x > 0, x[0] > -1),
    "in place": lambda x, ids: operator.iand(x[:, 0] > 0, x[:, 1] < 1),
    "in place of integers": lambda x, ids: operator.ior(ids[:, 0] > 1, x[:, 1] < 0),
    "diff": lambda x, ids: np.diff(x > 0)[:, 0],
    "vmap": lambda x, ids: rm.vmap(lambda row: (row[0] > 0) + (row[1] > 0))(x),
    "where": lambda x, ids: np.where(ids[:, 0] > 0, x[:, 0] > 0, False),
}


@pytest.mark.parametrize("rows", ROW_MASKS.values(), ids=ROW_MASKS)
def test_what_is_made_of_comparisons_is_still_a_mask(rows):
    replays_as_numpy(lambda x, ids: rm.index_set(x, rows(x, ids), 7) + rows(x, ids)[:, None])


def test_comparisons_that_become_numbers_add_up():
    def count(x, ids):
        masks = x > 0, x > -1
        return sum(masks) + (masks[0].astype("f") + masks[1]) + np.stack(masks).sum(0)

    replays_as_numpy(count)


def test_a_comparison_as_the_seed_of_a_gradient_adds_up():
    def twice(x, ids):
        x = rm.Variable(x)
        return rm.constant((x + x).grad(x > 0, create_graph=True).get(x))

    replays_as_numpy(twice)


def test_picking_by_part_of_a_comparison_is_refused():
    with pytest.raises(ValueError, match="reads a value on the host"):
        rm.capture(lambda x: x[(x > 0)[:, 0]])(np.ones((4, 3)))


def test_writing_a_comparison_only_somewhere_is_refused():
    @rm.capture
    def step(x, ids):
        return np.add(ids, x > 0, out=ids.copy(), where=ids > 1)

    with pytest.raises(TypeError, match=r"np.add.*where.*use np.where"):
        step(np.ones(3), np.arange(3))


def test_a_comparison_that_is_returned_is_still_a_mask():
    positive, clear = rm.capture(lambda x: x > 0), rm.capture(lambda x, m: rm.index_set(x, m, 0))
    for x in np.random.randn(3, 5):
        assert_close(rm.constant(x)[positive(x)], x[x > 0])
        assert_close(clear(x, positive(x)), np.minimum(x, 0))


LARGE = 2**24 + 1  # The first integer that float32 rounds.
POWERS = 2 ** np.arange(30, 42)


def packed(m, ids):
    code = 0
    for bit in [*m.ravel()] * 3:
        code = code * 2 + bit
    return code


def less_in_place(m, ids):
    m = m * 1
    m -= ids
    return m


WITH_INTEGERS = {
    "where of arrays": lambda m, ids: np.where(m, ids, -1),
    "where of numbers": lambda m, ids: np.where(m, LARGE, 0),
    "product": lambda m, ids: ids * m + ~m * LARGE,
    "difference": lambda m, ids: (m - ids) + (LARGE + 1 - m),
    "in place": less_in_place,
    "one op later": lambda m, ids: np.where(m, 1, 0) * ids + (1 - m) * ids[::-1],
    "small factors": lambda m, ids: np.where(m, 4097, 3) * np.where(m, 4099, 5),
    "power": lambda m, ids: (m + 2) ** 17 + 7 ** (m + 9) + (m + 4096) ** 2 + (m + 300) ** 3,
    "choices": lambda m, ids: np.maximum(m, ids) + np.clip(m * ids, 5, None) - abs(-(m * ids)),
    "remainder": lambda m, ids: (m * ids) % 7 + (m + ids) // 3,
    "count": lambda m, ids: m.sum(1, keepdims=True) * ids + np.count_nonzero(m * ids),
    "running": lambda m, ids: np.cumsum(a=m * ids) + np.cumprod(m + 4),
    "reductions": lambda m, ids: (m * ids).max(0) + (m + 200).prod(0) + np.sort(m * ids, 0)[-1],
    "running maximum": lambda m, ids: np.maximum.accumulate(m * ids) + np.add.reduce(m * ids),
    "packed bits": packed,
    "matrix product": lambda m, ids: m.ravel() @ (POWERS + 1) + np.dot(m, ids.T),
    "outer": lambda m, ids: np.outer(m, ids) + np.einsum("ij,ij", m * 1, ids),
    "joins": lambda m, ids: np.stack([m, ids]) + np.concatenate([m[None], ids[None]]),
    "select": lambda m, ids: np.select([m, ids % 2 == 0], [ids, -ids], 1),
    "comparison": lambda m, ids: (m * ids == ids // 2 * 2) + (m * ids > LARGE + 4) * 2,
    "index": lambda m, ids: (m * 1)[(m * ids % 4)[:, 0]] + np.diff(m * ids).sum(),
    "bits": lambda m, ids: ((m * ids) & 6) + (m | ids) + ~(m * 2),
    "like": lambda m, ids: np.full_like(m * 1, LARGE) * (np.ones_like(m) + m),
    "as integers": lambda m, ids: (m * ids).astype(int),
    "count of many": lambda m, ids: np.cumsum(np.tile(m, (100, 1))),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("function", WITH_INTEGERS.values(), ids=WITH_INTEGERS)
def test_a_comparison_rounds_no_integer(function, dtype):
    step = rm.capture(lambda x, ids: function(x.astype(dtype) > 0, ids))
    ids = LARGE + np.arange(12).reshape(4, 3)
    for x in np.random.randn(3, 4, 3):
        with rm.autocast(None if dtype == "float32" else dtype):
            found = np.asarray(rm.to_value(step(x, ids)))
        assert found.tolist() == np.asarray(function(x > 0, ids)).tolist()


def test_integers_from_a_comparison_promote_nothing():
    def weighted(x, ids):
        return x * np.where(x > 0, ids, 1) + x / ((x > 0) * ids + 1).mean()

    x, ids = np.random.randn(4, 3), np.arange(12).reshape(4, 3)
    found = rm.capture(weighted)(x, ids)
    assert found.dtype == np.float32
    assert_close(found, weighted(x, ids))


def test_small_integers_from_a_comparison_keep_its_type():
    assert rm.capture(lambda x: (2 * (x > 0) - 1).sum(0))(np.ones((4, 3))).dtype == np.float32


def test_floats_from_a_16_bit_comparison_have_32_bits():
    step = rm.capture(lambda x: np.where(x.astype("bfloat16") > 0, 0.9, 0.1))
    assert_close(step(np.array([1.0, -1.0])), [0.9, 0.1])


@pytest.mark.parametrize(
    "function", [lambda m, ids: np.where(m, ids << 20, 0), lambda m, ids: m * ids * ids]
)
def test_integers_beyond_float64_are_reported(function):
    step, x = rm.capture(lambda x, ids: function(x > 0, ids)), np.ones(3)
    for _ in range(3):
        step(x, np.arange(3)).as_ndarray()
    with pytest.warns(RuntimeWarning, match=r"2\*\*53 .* \(x > 0\).astype\(int\)"):
        step(x, np.arange(3) + 2**40 + 1).as_ndarray()


def test_uint64_beside_int64_gives_floats():
    def join(x, large, ids):
        return np.append(np.where(x > 0, large, ids), ids) / 2 + rm.constant(large)[0]

    given = np.array([1.0, -1]), np.array([2**64 - 1, 2**63], np.uint64), np.arange(2)
    with warnings.catch_warnings(action="ignore"):  # Of rounding, which NumPy does too.
        assert_close(rm.capture(join)(*given), join(*given))


def test_uint64_times_a_count_divides_as_floats_do():
    step = rm.capture(lambda x, large: large * ((x > 0) * 1) // (x > 2))
    assert step(np.array([1.0, 3]), np.uint64([5, 7])).as_ndarray().tolist() == [np.inf, 7]


def test_integers_that_numpy_will_not_join_are_refused():
    with pytest.raises(TypeError, match="to_end"):
        rm.capture(lambda ids: np.ediff1d(ids, -1))(np.uint8([1, 5, 3]))


def test_a_comparison_made_integer_holds_64_bits():
    step = rm.capture(lambda x, ids: np.where((x > 0).astype(int), ids, -1))
    assert step(np.array([1.0, -1.0]), np.full(2, 2**62 + 1)).new_array().tolist() == [
        2**62 + 1,
        -1,
    ]


OF_INTEGERS = {
    "methods": lambda ids: ids.cumsum(1).clip(0, 2 * LARGE).swapaxes(0, 1).repeat(2, 0),
    "first match": lambda ids: (ids % 3 == 0).argmax(1),
    "sorted": lambda ids: np.sort(ids) + np.take_along_axis(ids, np.argsort(-ids, stable=True), 1),
    "counts": lambda ids: np.bincount(np.ravel(ids) % 5, minlength=5),
    "host table": lambda ids: np.take_along_axis(LARGE + np.arange(7)[None], ids % 7, 1),
    "padded mask": lambda ids: np.pad(np.tril(ids % 2 == 0), 1),
    "joined masks": lambda ids: np.append(ids % 2 == 0, ids % 3 == 0),
    "members": lambda ids: np.isin(ids, [LARGE + 1, LARGE + 4]) | np.isclose(ids % 7, 3),
    "members of many": lambda ids: np.isin(ids, LARGE + np.arange(40, 1, -3), invert=True),
    "members of its own": lambda ids: np.isin(ids - 1, ids // 2 * 2),
    "places": lambda ids: np.searchsorted(LARGE + np.arange(1, 12, 3), ids),
    "32 bits": lambda ids: np.maximum.accumulate(ids.astype(np.int32), 1),
    "product": lambda ids: ids @ (ids.T % 3),
    "grid": lambda ids: np.meshgrid(ids[0], ids[:, 0])[1],
}


@pytest.mark.parametrize("function", OF_INTEGERS.values(), ids=OF_INTEGERS)
def test_numpy_takes_the_integers_of_a_step(function):
    step = rm.capture(function)
    for _ in range(3):
        ids = LARGE + np.random.permutation(12).reshape(4, 3)
        np.testing.assert_array_equal(step(ids).new_array(), function(ids), strict=True)


@pytest.mark.parametrize("function", [np.flatnonzero, np.argwhere, lambda ids: ids.nonzero()])
def test_a_step_cannot_ask_where_its_integers_are_not_zero(function):
    step = rm.capture(function)
    with pytest.raises(ValueError, match="capture"):
        for _ in range(3):
            step(np.arange(4))


def test_integers_outside_a_step_have_the_same_methods():
    ids = LARGE + np.arange(6).reshape(2, 3)
    given = rm.GPUValue(ids, dtype=np.int64)
    np.testing.assert_array_equal(given.cumsum(1), ids.cumsum(1), strict=True)
    np.testing.assert_array_equal((given @ given.T).new_array(), ids @ ids.T, strict=True)


def test_a_captured_bincount_keeps_its_length():
    step = rm.capture(lambda ids, x: np.bincount(ids, x, 3))
    assert_close(step(np.array([2, 0, 2]), np.array([1.0, 2, 4])), [2, 0, 5])
    with pytest.raises(IndexError, match="index 3"):
        step(np.array([2, 0, 3]), np.ones(3)).as_ndarray()


def test_a_complex_argument_is_a_node():
    step = rm.capture(lambda z: np.fft.ifft2(z * z.conj().T))
    for real, imag in np.random.randn(4, 2, 6, 6):
        z = real + 1j * imag
        assert_close(step(z), np.fft.ifft2(z * z.conj().T))


def test_a_comparison_can_mask_attention():
    def attend(x, ids):
        q = x[None, None]
        return rm.attention(q, q, q, mask=np.tril(x @ x.T > 0))

    replays_as_numpy(attend)


def test_the_statistics_of_integers():
    replays_as_numpy(lambda x, ids: x * ids.std() + ids.var(0) + ids.trace())


def test_an_attribute_with_a_computed_name_is_stored_by_each_replay():
    model = rm.Model()

    @rm.capture
    def step(x):
        for i in range(2):
            setattr(model, f"feature{i}", x * i)

    for value in range(6):
        step(np.full(1, float(value)))
        assert float(model.feature1) == value


@pytest.mark.parametrize("x", [np.ones(2), np.ones(2, int)])
def test_a_change_in_place_that_an_argument_misses_is_loud(x):
    def double(x):
        x *= 2
        return x

    with warnings.catch_warnings(action="error"):
        assert_close(rm.capture(lambda x: double(x) + 1)(x), [3, 3])
    with pytest.warns(RuntimeWarning, match="change an array in place"):
        rm.capture(lambda x: double(x) + x)(x)
    with pytest.warns(RuntimeWarning, match="change an array in place"):
        rm.capture(lambda x: (operator.iand(mask := x > 0, x < 1), mask))(x * 1.0)


def test_timestamps_that_float32_blurs_are_loud():
    step = rm.capture(lambda t: t - t[0])
    with warnings.catch_warnings(action="error"):
        for fine in np.full(2, 0.1), np.array([0.3, 0.1 + 0.2]), np.array([1e4, 1e4 + 0.5, 0.1]):
            rm.capture(np.negative)(fine)
    with pytest.warns(RuntimeWarning, match="rounded to float32"):
        step(1.7e9 + np.arange(3.0))


def test_a_refusal_that_the_step_catches_is_loud():
    def step(x):
        with contextlib.suppress(ValueError):
            x = x * float(x.sum())
        return x

    with pytest.warns(RuntimeWarning, match="has caught this error"):
        rm.capture(step)(np.ones(2))


def hidden(x, ids):
    labels = ids.copy()
    labels[x < 0] = -100
    return labels


def with_a_new_cache(x, ids):
    q, cache = x[None, None], rm.KVCache(8)
    return rm.attention(q, q, q, causal="end", cache=cache) + cache.length


@pytest.mark.parametrize(
    "function",
    [
        hidden,
        with_a_new_cache,
        lambda x, ids: ids[np.arange(4), (x > 0).sum(1) - 1],
        lambda x, ids: np.take(ids, (x > 0).sum(1, dtype=np.int32)),
        lambda x, ids: (x > 0).sum(1).copy() & 1,
        lambda x, ids: np.ceil((np.tile(x, 25) < 9)[:, :25].sum() * 0.15),
        lambda x, ids: np.mean(ids == 1, where=ids != 0),
        lambda x, ids: (ids.cumsum(1) - 1).clip(0).mT,
        lambda x, ids: sum(divmod(x.argmax(1), 2)),
        lambda x, ids: scipy.special.gammaln(ids + 2) + stats.poisson.logpmf(ids, 2.0),
        lambda x, ids: rm.vmap(lambda i: (i + 2**25).reshape(3, 1).cumsum() % 2)(ids),
        lambda x, ids: rm.vmap(lambda x, i: rm.index_set(x, i > 0, 0))(x, ids),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_counts_and_ids_mix(function):
    replays_as_numpy(function)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize(
    "function",
    [
        lambda mask, ids: ids * mask * 100 * 100 * 100 * 100 * 100,
        lambda mask, ids: mask - ids,
        lambda mask, ids: np.where(mask, ids, 1) - 2,
        lambda mask, ids: mask * np.arange(3, dtype=ids.dtype) * 127,
        lambda mask, ids: (mask ^ ids) + np.maximum(mask, ids) + (ids > mask),
        lambda mask, ids: mask * ids.dtype.type(100) * 100 - (ids << mask),
        lambda mask, ids: np.stack([mask, ids]) - np.cross(mask, ids * 60) * 100,
        lambda mask, ids: (ids * 60) @ mask.T * 100 + np.einsum("ij,kj", mask, ids * 60),
        lambda mask, ids: np.subtract.outer(mask[0], ids[0]) + np.polysub(ids[0], ids[1] + 1),
        lambda mask, ids: np.broadcast_arrays(mask * 0.5, ids)[1] * 100 * 100,
        lambda mask, ids: np.cumsum(np.tile(mask, 50), dtype=ids.dtype) * 100,
        lambda mask, ids: np.nanmax(ids, 0) * 100 * 100 + np.vdot(ids * 60, ids * 60),
    ],
)
def test_narrow_integers_wrap_round_beside_a_comparison(function, dtype):
    replays_as_numpy(lambda x, ids: function(x > 0, ids.astype(dtype)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: np.reciprocal((x > 0) + 1) + ((x > 0) + 1) ** -1.0,
        lambda x, ids: np.reciprocal(x > -9) + np.reciprocal(ids + 1),
        lambda x, ids: np.polyadd(x[0] > 0, x[1] > -1),
        lambda x, ids: np.full_like(x > 0, x[0, 0]) + np.full_like((x > 0) * 2, x[0, 0] * 5),
        lambda x, ids: abs(x > 0) + np.nan_to_num(x > -1) + np.fmax(x > 1, x < 0),
        lambda x, ids: np.add.outer(x[0] > 0, ids[0] > 0) + np.maximum.reduce(x > 0),
        lambda x, ids: np.equal.outer(ids[0], ids[1]) | np.less.outer(x[0], x[1]),
        lambda x, ids: np.pad(x > 0, 1, constant_values=2) + (np.pad(x > 1, 1) << 3),
        lambda x, ids: np.copysign(np.arange(3, dtype=np.uint8), x) + np.nanmedian(ids),
        lambda x, ids: (x > 0) ** 2 * 100 * 100 + (ids > 0) ** 2 * 100 * 100,
        lambda x, ids: (x > 0).imag + (x > 0) + (x > -1),
        lambda x, ids: sum(np.modf(x > 0)) + np.modf(x > 0)[1] + (x > -1),
        lambda x, ids: np.isinf(np.ldexp(x > 0, ids.astype(np.uint8) * 10).astype(float)),
        lambda x, ids: np.exp(x > 0),
        lambda x, ids: np.heaviside(x > 0, x > -1) + np.isclose(x > 0, x > 1) + np.unwrap(x > 0),
        lambda x, ids: rm.top_k(x > 0, 2)[0],
        lambda x, ids: np.quantile(x > 0, 0.5, 0, method="nearest") + (x > 0),
        lambda x, ids: np.percentile(ids.astype(np.uint8), [90], method="lower") * 200,
        lambda x, ids: np.trapezoid(x, ids > 0) + np.trapezoid(x, x > 0),
        lambda x, ids: np.diag(ids[0], np.uint8(1)) + np.ediff1d(ids.astype(np.uint8))[:4],
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in ldexp")
def test_functions_of_comparisons_have_numpys_types(function):
    replays_as_numpy(function)


@pytest.mark.parametrize("function", [np.trapezoid, np.unwrap, lambda p: np.polymul(p, p)])
def test_functions_that_would_differ_on_the_way_are_refused(function):
    with pytest.raises((TypeError, ValueError), match="capture: .*(wraps round|leading zeros)"):
        rm.capture(function)(np.array([0, 200, 100], np.uint8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: -(x > 0),
        lambda x, ids: (x > 0) - (x < 0),
        lambda x, ids: np.sign(x > 0),
        lambda x, ids: np.ptp(x > 0),
        lambda x, ids: np.ediff1d(x > 0),
        lambda x, ids: np.ediff1d(ids, to_begin=x),
        lambda x, ids: np.ediff1d((x > 0) * 2, 0.5),
    ],
)
def test_what_numpy_refuses_of_comparisons_and_integers_is_refused(function):
    for run in function, rm.capture(function):
        with pytest.raises(TypeError, match="boolean|sign|compatible"):
            run(np.ones(3), np.arange(3))


@pytest.mark.parametrize("divide", [np.floor_divide, np.remainder, np.fmod])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_whole_numbers_divided_by_a_count_of_zero_are_zero(divide):
    replays_as_numpy(lambda x, ids: divide(ids + 5, x > 0) + divide(7, (x > 1).sum(0)))


@pytest.mark.parametrize(
    "read",
    [
        lambda x: np.all([x > 0, x < 1], 0),
        lambda x: operator.setitem(np.zeros(2, bool), ..., (x > 0)[1:]),
    ],
)
def test_a_comparison_that_numpy_reads_unasked_is_loud(read):
    with pytest.warns(RuntimeWarning, match="comparisons are on the GPU"):
        rm.capture(read)(np.ones(3))
