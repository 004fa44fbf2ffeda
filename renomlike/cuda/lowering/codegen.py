"""The macros through which a kernel reads a fused expression.

A kernel walks the elements of one shape by flat index, in one memory order, ``V`` at a time. It
ends its parameter list with ``OUTPUTS PARAMETERS`` and may use:

- ``T``, ``V``, and ``Index``, an unsigned type that holds a flat index;
- ``EVALUATE(i, c)``, which declares ``T r0[V], r1[V], ...``, the results for the elements from flat
  index ``i``, whose column is ``c = i % columns``;
- ``STORE(i)``, which writes the results that were asked to be kept.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ...base import layout
from ...base.layout import Order, Shape
from ..runtime import compiler
from .pending import Form, form


class Leaf(NamedTuple):
    """What the code depends on in an array operand."""

    shape: Shape
    strides: Shape
    dtype: np.dtype
    aligned: bool


Step = tuple[str, tuple[int, ...], bool]
"""A C expression, the positions of the earlier terms that fill it in, and whether it is float64."""

Terms = tuple[Any, ...]
"""An expression in evaluation order: a `Form`, a `Leaf`'s fields, a `Step`, None for a number."""


class Code(NamedTuple):
    """Generated macros, and what the launch needs to know about them."""

    macros: str
    extents: tuple[int, ...]  # Arguments that follow the operands.
    lanes: int
    order: Order
    columns: int
    compute: np.dtype
    outputs: tuple[Form, ...]  # Of the stored results.


def _runs(leaf: Leaf, shape: Shape, order: Order) -> list[tuple[int, int]]:
    """(length, stride in elements) from fastest to slowest, with even neighbours merged."""
    runs: list[tuple[int, int]] = []
    missing = len(shape) - len(leaf.shape)
    for axis in reversed(order):
        if shape[axis] == 1:
            continue
        own = axis - missing
        stride = leaf.strides[own] // leaf.dtype.itemsize if own >= 0 and leaf.shape[own] > 1 else 0
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * shape[axis], runs[-1][1])
        else:
            runs.append((shape[axis], stride))
    return runs or [(1, 0)]


def _period(runs: list[tuple[int, int]]) -> int:
    """The length of an operand that repeats along the slow axes, like a bias; else 0."""
    return runs[0][0] if len(runs) == 2 and runs[0][1] == 1 and runs[1][1] == 0 else 0


def _natural_order(leaves: list[Leaf], shape: Shape) -> Order:
    """The order of the first operand that has one, so that ops keep channels-last memory."""
    for leaf in leaves:
        if leaf.shape == shape:
            order = layout.order_of(leaf.shape, leaf.strides, leaf.dtype.itemsize)
            if order is not None:
                return order
    return layout.row_major(len(shape))


def _load(
    n: int, leaf: Leaf, runs: list[tuple[int, int]], lanes: int, columns: int
) -> tuple[str, dict[str, int]]:
    """Code that fills the array ``TO`` from the pointer ``FROM``, and the arguments it needs."""
    (length, stride), whole = runs[0], leaf.aligned or lanes == 1
    if len(runs) == 1 and stride == 0:
        return "LANES(k_) TO[k_] = T(FROM[0]);", {}
    if len(runs) == 1 and stride == 1 and whole:
        return "load(FROM + (i), TO);", {}
    if _period(runs) == columns and whole:
        return "load(FROM + (c), TO);", {}

    extents = {f"s{n}_{j}": run[1] for j, run in enumerate(runs)}
    extents |= {f"n{n}_{j}": run[0] for j, run in enumerate(runs[:-1])}
    locate = "long long o_ = 0; " + "".join(
        f"o_ += (j_ % Index(n{n}_{j})) * s{n}_{j}; j_ /= Index(n{n}_{j}); "
        for j in range(len(runs) - 1)
    )
    locate += f"o_ += j_ * s{n}_{len(runs) - 1};"
    if length % lanes == 0 and stride == 0:
        return f"{{ Index j_ = (i); {locate} LANES(k_) TO[k_] = T(FROM[o_]); }}", extents
    if stride == 1 and whole and all(x % lanes == 0 for x in [length, *(s for _, s in runs[1:])]):
        return f"{{ Index j_ = (i); {locate} load(FROM + o_, TO); }}", extents
    return f"LANES(k_) {{ Index j_ = (i) + k_; {locate} TO[k_] = T(FROM[o_]); }}", extents


@functools.lru_cache(maxsize=8192)
def generate(
    terms: Terms,
    results: tuple[int, ...],
    stored: tuple[tuple[int, np.dtype], ...],
    shape: Shape,
    order: Order | None,
    columns: int | None,
) -> Code:
    """Write the macros.

    Args:
        terms: The expression.
        results: Positions of the terms that become ``r0``, ``r1`` and so on.
        stored: The results that ``STORE`` writes, each with the type to write it in.
        shape: The shape that every operand is broadcast to.
        order: The order in which the kernel walks it. None follows the operands.
        columns: The kernel's row length. None follows the operands.
    """
    forms = {n: term for n, term in enumerate(terms) if isinstance(term, Form)}
    terms = tuple(
        (term.shape, term.strides, term.dtype, True) if n in forms else term
        for n, term in enumerate(terms)
    )
    leaves = {n: Leaf(*term) for n, term in enumerate(terms) if term and len(term) == 4}
    order = _natural_order(list(leaves.values()), shape) if order is None else order
    runs = {n: _runs(leaf, shape, order) for n, leaf in leaves.items()}
    count = math.prod(shape)

    dtypes = [leaf.dtype for leaf in leaves.values()] + [dtype for _, dtype in stored]
    wide = any(term and len(term) == 3 and term[2] for term in terms)
    wide = wide or any(dtype.itemsize == 8 and dtype.kind == "f" for dtype in dtypes)
    lanes = 2 if wide else 8 if any(dtype.itemsize == 2 for dtype in dtypes) else 4
    if columns is None:
        periods = [p for p in map(_period, runs.values()) if p and p % lanes == 0 and p <= 4096]
        columns = periods[0] if periods else math.gcd(count, lanes)
    lanes = math.gcd(lanes, columns)

    parameters, loads, steps = [], [], []
    extents: dict[str, int] = {}
    for n, term in enumerate(terms):
        if term is None:
            parameters.append(f"const double p{n}")
            steps.append(f"const T t{n} = T(p{n});")
        elif n in leaves:
            parameters.append(f"const {compiler.c_type(leaves[n].dtype)}* __restrict__ p{n}")
            parts = {str(n): f"p{n}"}
            if n in forms and forms[n].rows:
                parts = {f"{n}_{j}": f"(p{n} + {j} * pitch{n})" for j in range(forms[n].rows)}
                extents[f"pitch{n}"] = forms[n].pitch // forms[n].dtype.itemsize
            load, needed = _load(n, leaves[n], runs[n], lanes, columns)
            for name, start in parts.items():
                loads.append(
                    f"T v{name}[V]; " + load.replace("FROM", start).replace("TO", f"v{name}")
                )
                steps.append(f"const T t{name} = v{name}[k_];")
            extents |= needed
        else:
            steps.append(f"const T t{n} = {term[0].format(*(f't{j}' for j in term[1]))};")
    parameters += [f"const long long {name}" for name in extents]
    steps += [f"r{r}[k_] = t{n};" for r, n in enumerate(results)]
    declared = ", ".join(f"r{r}[V]" for r in range(len(results)))
    kept = {r: compiler.c_type(dtype) for r, dtype in stored}

    compute = np.dtype(np.float64 if wide else np.float32)
    macros = compiler.define(
        T=compute,
        V=lanes,
        OUTPUTS="".join(f", {c_type}* __restrict__ out{r}" for r, c_type in kept.items()),
        PARAMETERS="".join(f", {parameter}" for parameter in parameters),
        **{
            "EVALUATE(i, c)": f"T {declared}; {{ {' '.join(loads)} "
            f"LANES(k_) {{ {' '.join(steps)} }} }}",
            "STORE(i)": " ".join(f"store(out{r} + (i), r{r});" for r in kept),
        },
    )
    macros += f"typedef unsigned {'int' if count < 2**30 else 'long long'} Index;\n"
    outputs = tuple(form(shape, dtype, order, (), 0) for _, dtype in stored)
    return Code(macros, tuple(extents.values()), lanes, order, columns, compute, outputs)
