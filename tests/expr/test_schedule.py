"""How graphs are divided into kernels, and that their text does not depend on their sizes."""

import re
import weakref

import numpy as np
import pytest

from renomlike.base.layout import row_major
from renomlike.cuda.lowering import codegen, loops
from renomlike.cuda.lowering.body import Output
from renomlike.cuda.lowering.pending import Buffer, Pending, Trace, form
from renomlike.expr import graph
from renomlike.expr.schedule import Schedule

FLOAT32 = np.dtype(np.float32)


def dense(shape):
    return form(shape, FLOAT32, row_major(len(shape)), (), 0)


def array(*shape):
    return Buffer(dense(shape), memory=0)


def each(function, *operands):
    return Pending(function, operands, np.broadcast_shapes(*(x.shape for x in operands)), FLOAT32)


def reduced(kind, x, axis):
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return Pending(graph.Reduce(kind, (axis,)), (x,), shape, FLOAT32)


def schedule(*results):
    trace = Trace()
    positions = trace.add(results, True)
    return Schedule(graph.typed(trace.terms), positions)


def kernels(*results):
    return [kernel for kernel, _ in schedule(*results).kernels]


def written(*results):
    """For each kernel, the shapes that it writes."""
    return [[each.graph[n].shape for n in each.results] for each in kernels(*results)]


def code_of(kernel):
    outputs = [Output(j, dense(kernel.graph[j].shape)) for j in kernel.results]
    return loops.generate(kernel, outputs, 132) if kernel.axes else codegen.writer(kernel, outputs)


def softmax(x):
    e = each(np.exp, each(np.subtract, x, reduced("max", x, 1)))
    return each(np.divide, e, reduced("sum", e, 1))


def forces(x):
    apart = each(np.subtract, x[None, :], x[:, None])
    squared = reduced("sum", each(np.square, apart), 2)
    return reduced("sum", each(np.divide, apart, each(np.sqrt, squared)), 1)


def smoothed(u):
    near = [Pending(graph.rolled(u.shape, s), (u,), u.shape, FLOAT32) for s in ((1, 0), (0, 1))]
    return each(np.tanh, each(np.add, u, each(np.add, *near)))


def test_a_softmax_over_many_rows_is_one_kernel_and_over_few_is_spread_out():
    assert len(kernels(softmax(array(4096, 1000)))) == 1
    assert written(softmax(array(2, 10**6))) == [[(2, 1)], [(2, 1)], [(2, 10**6)]]


def test_a_norm_is_one_kernel_even_if_its_scale_is_worth_storing():
    x = array(8192, 2048)
    scale = each(np.sqrt, each(np.tanh, reduced("sum", each(np.square, x), 1)))
    assert len(kernels(each(np.divide, x, scale))) == 1


def test_all_pairs_are_never_stored():
    assert written(forces(array(4096, 3))) == [[(4096, 1, 3)]]


def test_sums_of_one_array_share_a_pass():
    x = array(100_000, 64)
    assert written(reduced("sum", x, 0), reduced("sum", each(np.square, x), 0)) == [[(1, 64)] * 2]


def test_a_loop_of_stencils_is_cut_before_its_work_multiplies():
    u = array(2048, 2048)
    for _ in range(6):
        u = smoothed(u)
    assert written(u) == [[u.shape]] * 3


def test_short_reductions_are_not_unrolled_in_one_another_without_end():
    x = array(100, 8, 8, 8, 4, 4)
    for axis in range(5, 0, -1):
        x = reduced("max", x, axis)
    assert len(kernels(x)) == 3


def test_a_long_chain_that_nothing_shares_is_cut_too():
    total = array(64, 1)
    for _ in range(200):
        total = each(np.add, total, reduced("sum", each(np.tanh, array(64, 8)), 1))
    assert 3 <= len(kernels(total)) <= 6


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_long_text_takes_fewer_lanes(is_summed):
    def lanes(count):
        x, total = array(64, 1024), array(32, 512)
        for k in range(count):
            rolled = Pending(graph.rolled(x.shape, (k, 4 * k)), (x,), x.shape, FLOAT32)
            total = each(np.add, total, rolled[:32, :512])
        (kernel,) = kernels(reduced("sum", total, 0) if is_summed else total)
        return int(re.search(r"#define V (\d)", code_of(kernel).macros)[1])

    assert lanes(120) < lanes(10) == 4


def test_a_kernel_does_not_take_along_what_it_cannot_help():
    v, total, waiting = each(np.exp, array(1024)), array(1024, 1024), []
    for _ in range(9):
        waiting.append(outer := each(np.multiply, v[:, None], array(1024)))
        waiting.append(total := each(np.add, total, outer))
    trace, near = Trace(), each(np.sin, v)
    trace.add([v])
    trace.add_neighbours([*map(weakref.ref, [*waiting, near])])
    assert trace.nodes[1:] == [v, near]


def test_windows_keep_their_channels_last():
    x = array(2, 8, 8, 32)
    windows = graph.windowed(x.shape, (1, 2), (3, 3))
    (kernel,) = kernels(each(np.exp, Pending(windows, (x,), windows.shape, FLOAT32)))
    assert kernel.order == (0, 1, 2, 4, 5, 3)


def test_a_part_of_a_join_that_a_kernel_passes_by_is_still_computed_before_it():
    part = each(lambda a, b: a / b, array(700, 899), array(700, 899))
    where = [graph.sliced((700, 900), (..., cut)) for cut in np.s_[:-1, -1:]]
    joined = Pending(graph.Place(tuple(where), False), (part, array(700, 1)), (700, 900), FLOAT32)
    total = reduced("sum", joined[:, -1:], 0)
    done = set()
    for kernel, terms in schedule(total, each(np.multiply, part, total)).kernels:
        computed = [kernel.graph[n] for n in terms if n not in done]
        assert {j for term in computed for j in getattr(term, "operands", ())} <= set(terms)
        done.update(kernel.results)


def test_a_dear_row_is_not_computed_again_for_each_column():
    row = array(1, 4096)
    for _ in range(4):
        row = each(np.sin, row)
    assert written(each(np.multiply, array(4096, 4096), row)) == [[(1, 4096)], [(4096, 4096)]]


@pytest.mark.parametrize(
    "program",
    [
        lambda n: softmax(array(n, n)),
        lambda n: forces(array(n, 3)),
        lambda n: smoothed(array(n, n)),
    ],
)
def test_a_new_size_needs_no_new_code(program):
    texts = set()
    for n in 1001, 1003, 1237, 2999:
        (kernel,) = kernels(program(n))
        texts.add(code_of(kernel).macros)
    assert len(texts) == 1
