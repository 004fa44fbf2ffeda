"""What can be checked without a GPU: kernels compile, and bindings match NVIDIA's headers."""

import functools
import importlib
import os
import pkgutil
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import renomlike.cuda
from renomlike.base.dtypes import bfloat16
from renomlike.cuda.lowering import codegen
from renomlike.cuda.lowering.body import Output
from renomlike.cuda.runtime import binding, compiler
from renomlike.expr.graph import NUMBER, Stored
from renomlike.expr.schedule import Schedule

from . import samples


def require(module):
    """CI installs NVIDIA's wheels, so there a missing one is a failure."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


def modules_in(package):
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


SAMPLES = [
    (file, macros)
    for module in modules_in(samples)
    for file, variants in module.SAMPLES.items()
    for macros in variants
]


def source_macros(dtype):
    """An expression with every kind of operand: flat, per column, strided, single and a number."""
    layouts = [((4, 16), (16, 1)), ((16,), (1,)), ((4, 16), (1, 4)), ((), ())]
    leaves = [Stored(shape, dtype, steps) for shape, steps in layouts]
    term = "maximum({0} * {1} + {2}, {3}) * {4}", (0, 1, 2, 3, 4), (4, 16), dtype, 0
    schedule = Schedule(codegen.parse((*leaves, NUMBER, term)), (5, 0, 1, 2), (4, 16), loops=False)
    return codegen.reader(schedule, [Output(0, leaves[0])], (0, 1), 16).macros


def test_every_kernel_file_has_a_sample():
    assert {file for file, _ in SAMPLES} == {path.name for path in compiler.folder().glob("*.cu")}


@pytest.mark.parametrize("file, macros", SAMPLES, ids=[file for file, _ in SAMPLES])
def test_kernels_compile(file, macros):
    require("cupy")
    nvrtc = require("cupy_backends.cuda.libs.nvrtc")
    dtypes = np.dtype(np.float64), bfloat16()
    for prefix in [""] if macros.startswith("#define T ") else map(source_macros, dtypes):
        program = nvrtc.createProgram(compiler.source(file, prefix + macros), file, [], [])
        try:
            nvrtc.compileProgram(program, [*compiler.OPTIONS, "--gpu-architecture=sm_90"])
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        assert nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)


BINDINGS = {
    module.__name__: value
    for module in modules_in(renomlike.cuda)
    for value in vars(module).values()
    if isinstance(value, binding.Binding)
}
CHECKER = """
#include <cublasLt.h>
#include <cudnn.h>
#include <type_traits>
template <class A> constexpr char letter() {
  if (std::is_pointer_v<A>) return 'p';
  if (std::is_floating_point_v<A>) return sizeof(A) == 4 ? 'f' : 'd';
  return sizeof(A) == 4 ? 'i' : 'l';
}
template <class R, class... A> constexpr bool takes(R (*)(A...), const char* letters) {
  return ((*letters++ == letter<A>()) && ...) && !*letters;
}
"""


@functools.cache
def include_options():
    roots = require("nvidia").__path__
    return [f"-I{folder}" for root in roots for folder in Path(root).glob("*/include")]


def test_bindings_match_the_headers():
    checks = []
    for api in BINDINGS.values():
        for name, letters in api.functions.items():
            sized = re.sub("z", "l", letters).replace("u", "i")
            checks.append(f'static_assert(takes({name}, "{sized}"), "{name}");')
        checks += [f'static_assert({name} == {n}, "{name}");' for name, n in api.constants.items()]
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", *include_options(), "-xc++", "-"]
    done = subprocess.run(
        command, input=CHECKER + "\n".join(checks), capture_output=True, text=True
    )
    assert len(checks) > 50 and done.returncode == 0, done.stderr
