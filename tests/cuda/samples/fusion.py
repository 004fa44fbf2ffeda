import numpy as np

from renomlike.cuda.lowering import codegen, loops
from renomlike.cuda.lowering.body import Output
from renomlike.cuda.lowering.pending import form
from renomlike.expr.graph import NUMBER, Reduce, typed
from renomlike.expr.kernel import Kernel


def reduction(kind, axis, dtype):
    x = form((64, 64), dtype, (0, 1), (), 0)
    y = form((1, 64) if axis == 0 else (64, 1), dtype, (0, 1), (), 0)
    graph = typed((x, (Reduce(kind, (axis,)), (0,), y.shape, y.dtype, 0)))
    return loops.generate(Kernel(graph, (1,), x.shape, (0, 1), (axis,)), [Output(1, y)], 132).macros


def many_sums():
    x = form((64,), np.dtype("f4"), (0,), (), 0)
    graph = typed((x, NUMBER, (np.add, (0, 1), x.shape, x.dtype, 0)))
    return codegen.writer(Kernel(graph, (2,), x.shape, (0,)), [Output(2, x)], tabled=True).macros


def complex_formula(z, w):
    quotient = np.where(z == w, np.exp(z * z.real) / w, -np.log(z.conj() - w.imag) / z.real)
    return (+quotient * 1j + (z != 0)).rounded(np.dtype("c8"))


def complex_map(dtype):
    x = form((64,), np.dtype(dtype), (0,), (), 0)
    graph = typed((x, x, (complex_formula, (0, 1), x.shape, x.dtype, 0)))
    return codegen.writer(Kernel(graph, (2,), x.shape, (0,)), [Output(2, x, "add")]).macros


SAMPLES = {
    "delay.cu": ["#define T float\n#define V 1\n"],
    "elementwise.cu": ["", many_sums(), complex_map("c8"), complex_map("c16")],
    "reduce.cu": [
        reduction("sum", 0, np.dtype("f4")),
        reduction("sum", 1, np.dtype("c8")),
        reduction("argmax", 1, np.dtype("f8")),
    ],
}
