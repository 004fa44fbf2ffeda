"""NumPy formulas as C expressions."""

import numpy as np
import pytest

from renomlike.cuda.lowering import scalars
from renomlike.cuda.runtime import compiler
from renomlike.expr import trace

from ..cuda.test_cuda_sources import require


def traced_ufuncs():
    for ufunc in {value for value in vars(np).values() if isinstance(value, np.ufunc)}:
        try:
            yield ufunc.__name__, ufunc(*map(trace.Symbol, "abc"[: ufunc.nin]))
        except TypeError:
            continue


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_ufunc_that_traces_compiles(dtype):
    require("cupy")
    nvrtc = require("cupy_backends.cuda.libs.nvrtc")
    formulas = dict(traced_ufuncs())
    assert {"arctanh", "signbit", "logaddexp", "floor_divide"} <= formulas.keys()
    body = "".join(f"*y++ = {scalars.code_of(result)};\n" for result in formulas.values())
    source = compiler.source("delay.cu", compiler.define(T=np.dtype(dtype), V=1))
    source += f'extern "C" __global__ void each(T* y, const T a, const T b) {{\n{body}}}'
    program = nvrtc.createProgram(source, "each.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*compiler.OPTIONS, "--gpu-architecture=sm_90"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    nvrtc.destroyProgram(program)


def test_a_formula_keeps_only_the_arguments_that_it_uses():
    formula = trace.Formula(trace.symbols(3)[2] * 2)
    assert formula.select(["a", "b", "c"]) == ["c"]


def test_a_formula_cannot_branch():
    with pytest.raises(TypeError, match="xp.where"):
        trace.Formula.of(lambda x: x if x > 0 else 0, 1)
