"""Every row of the table, and every elementwise op in it, where floating point is hard.

The reference is the same op in float64 on the CPU, at inputs where nothing is hard for it: the
table's other tests tie that to an independent version.
"""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

import renomlike as rm
from renomlike.core.interception import Interceptor, intercepting

from .cases import Case, as_tuple
from .test_ops import CASES, every_case, noise, on_cpu, run, variables

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@functools.cache
def elementwise_cases():
    """A row for each way in which the table calls an elementwise op, with its array inputs."""
    found = {}

    class Collector(Interceptor):
        def forward(self, op, inputs, options, run):
            values = [rm.to_value(x) for x in inputs]
            real = not any(map(np.iscomplexobj, values))
            if issubclass(op, rm.Pointwise) and real and np.broadcast(0, *values).size > 3:
                numbers = {i: x for i, x in enumerate(inputs) if np.isscalar(x)}
                name = " ".join(map(str, [op.__name__, *options.values(), *numbers]))
                if all(abs(x) < 1e9 for x in numbers.values()):  # Larger ones stand for infinity.
                    found.setdefault(name, (op, numbers, options, values))
            return run()

    def row(name, op, numbers, options, values):
        def call(*arrays):
            given = iter(arrays)
            inputs = [numbers[i] if i in numbers else next(given) for i in range(len(values))]
            return op.apply(*inputs, **options)

        arrays = np.broadcast_arrays(*(x for i, x in enumerate(values) if i not in numbers))
        draws = [lambda rng, shape, x=x: x.ravel()[:4] for x in arrays]
        return Case(call, None, [[(4,)] * len(arrays)], name, draws, limits=True)

    with intercepting(Collector()), rm.cuda.disable_cuda():
        for case in CASES:
            case.op(*variables(sample(case)))
    return [row(name, *call) for name, call in found.items()]


def sample(case):
    return max(case.inputs(), key=lambda arrays: min(arrays[0].size, 50))


def flat(results):
    return [np.asarray(rm.to_value(x), np.float64) for part in results for x in part]


def reference(case, arrays):
    """The outputs and the gradients, or None if the op refuses these values."""
    try:
        return flat(on_cpu(case, arrays))
    except (np.linalg.LinAlgError, ValueError):
        return None


def computed(case, arrays, dtype, **how):
    cast = dataclasses.replace(case, op=lambda *xs: case.op(*(x.astype(dtype) for x in xs)))
    return flat(run(cast if "16" in dtype else case, variables(arrays), **how))


def changed(arrays, position, change):
    return [change(x) if i == position else x for i, x in enumerate(arrays)]


# ---- Rounding and range ----

TYPES = {"float32": (2**-23, 1e38), "float16": (2**-10, 16000)}


def rounding_faults(case, arrays, dtype, floor=0):
    """The results that are further off than the rounding of the inputs explains."""
    step, largest = TYPES[dtype]
    arrays = flat([[rm.Node(x).astype(dtype) for x in arrays]])
    jitters = [zip(arrays, noise(arrays, seed), strict=True) for seed in (5, 6)]
    nearby = [[x * (1 + step * u) for x, u in jitter] for jitter in jitters]
    runs = [reference(case, each) for each in (arrays, *nearby)]
    if None in runs or not all((abs(x) < largest).all() for each in runs for x in each):
        return  # The right answer does not fit the type.
    results = zip(computed(case, arrays, dtype), *runs, strict=True)
    for n, (actual, expected, *others) in enumerate(results):
        moved = max(abs(other - expected).max(initial=0) for other in others)
        allowed = 16 * (moved + step * abs(expected).max(initial=1)) + floor
        if not (error := abs(actual - expected).max(initial=0)) <= allowed:
            yield f"{case.name}, {dtype}: result {n} is off by {error:.2g}, not {allowed:.2g}"


def faults_in_16_bits(case, arrays, position):
    """Squares of the larger inputs overflow float16. bfloat16 has the range of float32."""
    yield from rounding_faults(case, arrays, "float16")
    yield from rounding_faults(case, changed(arrays, position, lambda x: 300 * x), "float16")


@every_case
def test_a_large_mean_with_a_small_spread(case, device):
    # In these the first input gives both queries and keys, so the scores would be in the millions.
    if case.name not in ("attention_multi_head_lengths", "attention_packed_rotary"):
        arrays = changed(sample(case), 0, lambda x: x + 1000)
        assert [*rounding_faults(case, arrays, "float32", floor=1e-3)] == []


@every_case
def test_16_bits(case, device):
    assert [*faults_in_16_bits(case, sample(case), 0)] == []


def test_elementwise_ops_far_from_zero(device):
    faults = []
    for case in elementwise_cases():
        arrays = sample(case)
        for position in range(len(arrays)):
            faults += faults_in_16_bits(case, arrays, position)
            faults += rounding_faults(
                case, changed(arrays, position, lambda x: 1e20 * x), "float32"
            )
    assert faults == []


# ---- Zeros and infinities ----

APPROACHES = {0: (1e-14, -1e-14, 1e-20), np.inf: (1e9, 3e13), -np.inf: (-1e9, -3e13)}
# These are defined to jump at 0 or at infinity, or give what NumPy or the mask's rule gives there.
JUMPS = """
    Where Rate Remainder np.pairs np.nan_to_num np.linalg.norm np.linalg.svd np.linalg.lstsq
    np.spaces np.order_statistics complex_systems attention_causal attention_all_masks
""".split()


def limit_faults(case, arrays, position, value):
    """The results that differ from their limits, with a row of zeros or one infinite element."""
    ndim = arrays[position].ndim

    def holding(number):
        x = arrays[position].copy()
        x[(0,) * (ndim - 1 if value == 0 and ndim > 1 else ndim)] = number
        return changed(arrays, position, lambda _: x)

    runs = [reference(case, holding(number)) for number in APPROACHES[value]]
    if None in runs or case.name.split()[0] in JUMPS:
        return
    for create_graph in {False, case.twice}:
        try:
            results = computed(case, holding(value), "float64", create_graph=create_graph)
        except (np.linalg.LinAlgError, ValueError):
            return
        if value and not case.limits and any(np.isnan(x).any() for x in results):
            return
        for n, (actual, *near) in enumerate(zip(results, *runs, strict=True)):
            scale = 1 + abs(near[-1])
            wrong = (np.ptp(near, 0) < 1e-6 * scale) & ~(abs(actual - near[-1]) < 1e-5 * scale)
            if wrong.any():
                yield (
                    f"{case.name}, input {position} at {value}, create_graph={create_graph}: "
                    f"result {n} is {actual[wrong][0]}, not {near[-1][wrong][0]}"
                )


@every_case
def test_zeros_and_infinities(case, device, float64):
    values = APPROACHES if case.limits else (0, -np.inf)
    assert [fault for x in values for fault in limit_faults(case, sample(case), 0, x)] == []


@every_case
def test_zeros_in_the_other_inputs(case, float64):
    arrays = sample(case)
    others = () if case.name == "np.two_results" else range(1, len(arrays))  # divmod by 0 is NaN.
    assert [fault for i in others for fault in limit_faults(case, arrays, i, 0)] == []


def test_elementwise_ops_at_zero_and_infinity(device, float64):
    faults = []
    for case in elementwise_cases():
        arrays = sample(case)
        for position, value in itertools.product(range(len(arrays)), APPROACHES):
            faults += limit_faults(case, arrays, position, value)
    assert faults == []


# ---- Many terms ----

TOUCHY = "attention_all_masks", "np.sets"  # Its scores grow too; rounding makes values equal.


def tiled_run(case, arrays, dtype):
    """Column-major inputs, and a gradient that repeats as they do, so that roundings pile up."""
    inputs = variables([x.T.copy() for x in arrays])
    outputs = as_tuple(case.op(*(x.T.astype(dtype) for x in inputs)))
    grads = sum(np.sum((y.astype(rm.config.precision) + 0.3) ** 2) for y in outputs).grad()
    return flat([outputs, [grads.get(x, np.zeros(x.shape)) for x in inputs]])


@every_case
def test_many_terms_in_another_memory_order(case):
    if case.large_inputs is None or case.name in TOUCHY:
        pytest.skip("this row has no large form that is well conditioned")
    rm.config.set(use_numba=False)  # Compiling takes long, and tests/cpu ties the two together.
    arrays = [x.astype(np.float16).astype(np.float64) for x in case.large_inputs]
    with rm.config.using(precision=np.float64):
        expected = tiled_run(case, arrays, np.float64)
    for dtype, tolerance in ("float32", 1e-4), ("float16", 1e-2):
        for actual, exact in zip(tiled_run(case, arrays, dtype), expected, strict=True):
            if (largest := abs(exact).max(initial=1)) < TYPES[dtype][1]:
                assert abs(actual - exact).max(initial=0) < tolerance * largest
