"""What can be checked without a GPU: kernels compile, and bindings match NVIDIA's libraries."""

import importlib
import os
import pkgutil
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import renomlike.cuda
from renomlike.base.dtypes import bfloat16
from renomlike.cuda import machine, runtime
from renomlike.cuda.lowering import codegen
from renomlike.cuda.lowering.body import Output
from renomlike.cuda.runtime import binding, compiler
from renomlike.expr.graph import NUMBER, Stored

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

    def formula(x, w, b, low, scale):
        return np.maximum(x * w + b, low) * scale

    term = formula, (0, 1, 2, 3, 4), (4, 16), dtype, 0
    kernel = codegen.walk((*leaves, NUMBER, term), (5, 0, 1, 2), (4, 16), (0, 1))
    return codegen.reader(kernel, [Output(0, leaves[0])], 16).macros


def test_every_kernel_file_has_a_sample():
    assert {file for file, _ in SAMPLES} == {path.name for path in compiler.folder().glob("*.cu")}


# The oldest and the newest architecture that we claim, by the major version of CUDA.
ARCHITECTURES = {12: (60, 120), 13: (75, 120)}
LEAST = {"attention.cu": 80}  # On older cards the kernel is not chosen.


@pytest.mark.parametrize("end", [0, 1], ids=["oldest", "newest"])
@pytest.mark.parametrize("file, macros", SAMPLES, ids=[file for file, _ in SAMPLES])
def test_kernels_compile(file, macros, end):
    require("cupy")
    nvrtc = require("cupy_backends.cuda.libs.nvrtc")
    cuda = nvrtc.getVersion()[0]
    architecture = max(ARCHITECTURES[cuda][end], LEAST.get(file, 0))
    if not macros.startswith("#define T "):  # Between them, the two CUDAs try each type on each.
        macros = source_macros([np.dtype(np.float64), bfloat16()][(cuda + end) % 2]) + macros
    program = nvrtc.createProgram(compiler.source(file, macros), file, [], [])
    try:
        nvrtc.compileProgram(program, [*compiler.OPTIONS, f"--gpu-architecture=sm_{architecture}"])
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
#include <cusolverDn.h>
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


def test_the_libraries_load_and_have_every_function_that_we_bind():
    require("cupy")
    libraries = machine.survey(thorough=True).libraries
    assert all(isinstance(each, machine.Library) for each in libraries.values()), libraries
    assert len(libraries) == 4 and len({each.cuda for each in libraries.values()}) == 1, libraries
    for api in BINDINGS.values():
        library = runtime.load_library(api.library)
        assert [name for name in api.functions if not hasattr(library, name)] == []
        assert api._describe(0).endswith("SUCCESS")


def include_options():
    folders = [path for root in require("nvidia").__path__ for path in Path(root).glob("*/include")]
    wheels = {"crt": "crt (nvcc for CUDA 12)", "nv": "cccl", "cuda_runtime.h": "runtime"}
    lacking = [wheels[name] for name in wheels if not any((f / name).exists() for f in folders)]
    if lacking or not shutil.which("g++"):
        reason = f"needs g++, and NVIDIA's header wheels: {', '.join(lacking) or 'all are there'}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return [f"-I{folder}" for folder in folders]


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
