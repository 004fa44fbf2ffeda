"""The table of op cases. Each module here lists its rows in ``CASES``; test_ops.py runs them."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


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
    """

    op: Callable
    ref: Callable
    shapes: list
    name: str = ""
    draw: Callable | list = normal
    errors: list = field(default_factory=list)
    twice: bool = True
    captures: bool = True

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


def all_cases():
    modules = [f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__)]
    return [case for name in modules for case in importlib.import_module(name).CASES]
