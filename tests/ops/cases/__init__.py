"""The table of op cases. Each module here lists its rows in ``CASES``; test_ops.py runs them."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import renomlike as rm

LARGE = 1 << 15  # Elements, beyond every size at which the library changes its way of working.


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def normal(rng, shape):
    return rng.standard_normal(shape)


def between(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


@dataclass
class Case:
    """One op, or one way of calling it.

    Attributes:
        op: A function of the float inputs that gives a Node or a tuple of Nodes.
        ref: An independent version, on plain float64 arrays.
        shapes: The calls to try: each a shape, or a list of shapes for several inputs.
        name: The row's label, if the op's own name will not do.
        draw: ``draw(rng, shape)`` makes an input; a list gives one rule per input.
        errors: ``(call, exception type, pattern)`` for calls that must be refused.
        twice: Whether ``create_graph`` works. If not, it must raise.
        captures: Whether a step that uses the op can be captured.
        limits: Whether an infinite input must give the limit. If not, NaN will do too.
        grows: Whether its inputs may be made large. Those of a polynomial would take minutes.
    """

    op: Callable
    ref: Callable
    shapes: list
    name: str = ""
    draw: Callable | list = normal
    errors: list = field(default_factory=list)
    twice: bool = True
    captures: bool = True
    limits: bool = False
    grows: bool = True

    def __post_init__(self):
        self.name = self.name or self.op.__name__

    def inputs(self):
        """The arrays for each call. float32 holds them exactly."""
        rng = np.random.default_rng(0)
        for call in self.shapes:
            shapes = call if isinstance(call, list) else [call]
            rules = self.draw if isinstance(self.draw, list) else [self.draw] * len(shapes)
            drawn = [rule(rng, shape) for rule, shape in zip(rules, shapes, strict=False)]
            yield [np.asarray(array, np.float32).astype(np.float64) for array in drawn]

    @functools.cached_property
    def large_inputs(self):
        """A call's arrays, repeated along axes that the op lets grow; None if it has none."""
        for arrays in sorted(
            self.inputs() if self.grows else (), key=lambda arrays: -arrays[0].size
        ):
            axes = [(i, axis) for i, array in enumerate(arrays) for axis in range(array.ndim)]
            lengths = sorted({n for array in arrays for n in array.shape if n})
            equal = [[(i, a) for i, a in axes if arrays[i].shape[a] == n] for n in lengths]
            batch = np.argmax([array.size for array in arrays]), 0
            for chosen in [[batch] if batch in axes else [], *equal]:
                if chosen and arrays[0].size and (grown := self._grown(arrays, chosen)):
                    return grown
        return None

    def _grown(self, arrays, chosen):
        size = 0
        while size < LARGE:
            arrays = [
                np.tile(array, [2 if (i, axis) in chosen else 1 for axis in range(array.ndim)])
                for i, array in enumerate(arrays)
            ]
            try:
                with rm.config.using(use_numba=False), rm.cuda.disable_cuda():
                    outputs = as_tuple(self.op(*map(rm.Node, arrays)))
            except (ValueError, IndexError, TypeError):
                return None
            size = max(array.size for array in (*arrays, *outputs))
        return arrays


def all_cases():
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in modules for case in importlib.import_module(name).CASES]
