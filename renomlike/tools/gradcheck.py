"""Checking gradients against finite differences."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import config
from ..base import trees
from ..base.checks import is_positive
from ..base.dtypes import FLOAT64, is_inexact, promote
from ..base.types import Array
from ..core import Node, Variable, dispatch, modes
from ..cuda import random, runtime
from ..cuda.gpuvalue import GPUValue

Scalar = Callable[[Sequence[Node]], Any]
_MOST_ELEMENTS = 256
_SHOWN = 5


def _as_checked(value: object) -> np.ndarray | None:
    """A copy, with 64 bits a part, of an input that is to be checked, else None."""
    if not isinstance(value, np.ndarray | GPUValue | list):
        return None
    array = np.asarray(dispatch.to_values(value))
    return array.astype(promote(array.dtype, FLOAT64)) if is_inexact(array.dtype) else None


def _as_real(x: Array) -> Array:
    """Complex values get a last axis for their two parts."""
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def _noise(shape: tuple[int, ...], *seed: int) -> np.ndarray:
    """Weights of either sign, none so small that it would hide an error."""
    rng = np.random.default_rng(seed)
    return np.asarray(rng.uniform(0.5, 1.5, shape) * rng.choice([-1.0, 1.0], shape))


def _dot(values: Sequence[Any], weights: Sequence[Any]) -> Any:
    return sum(np.sum(value * weight) for value, weight in zip(values, weights, strict=True))


def _differences(
    scalar: Scalar, point: dict[str, np.ndarray], step: float, tolerance: float, size: float
) -> Iterator[str]:
    """Lines that describe where the gradient of ``scalar`` at ``point`` is wrong.

    ``size`` is that of the function's results, whose rounding errors stay even if they cancel.
    """

    def value_at(label: str, index: tuple, distance: float) -> float:
        moved = point[label].copy()
        moved[index] += distance
        return float(scalar([Variable(array) for array in (point | {label: moved}).values()]))

    variables = [Variable(array) for array in point.values()]
    total = scalar(variables)
    if not math.isfinite(float(total)):
        raise ValueError(
            "gradcheck: the function is NaN or infinite at these inputs; choose others"
        )
    rounding = 100 * np.finfo(np.float64).eps * max(abs(float(total)), size) / step
    grads = total.grad() if isinstance(total, Node) else None
    for (label, array), variable in zip(point.items(), variables, strict=True):
        found = None if grads is None else grads.get(variable, None)
        gradient = np.zeros(array.shape) if found is None else dispatch.to_value(found)
        chosen = np.random.default_rng(0).permutation(array.size)[:_MOST_ELEMENTS]
        indices = [np.unravel_index(position, array.shape) for position in sorted(chosen)]
        ours = np.array([gradient[index] for index in indices])
        slopes = np.array([value_at(label, i, step) - value_at(label, i, -step) for i in indices])
        slopes /= 2 * step
        scale = np.abs(slopes[np.isfinite(slopes)]).max(initial=0)
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(np.abs(ours - slopes), nan=np.inf)
        wrong = np.flatnonzero(~(errors <= tolerance * scale + rounding + 100 * step**2))
        if wrong.size:
            missing = ", and backward gave it no gradient" if found is None else ""
            yield f"{label} {array.shape}: {wrong.size} of {len(indices)} elements differ{missing}"
        for k in sorted(wrong, key=lambda k: -errors[k])[:_SHOWN]:
            place = ", ".join(map(str, indices[k]))
            yield f"  at [{place}] backward gives {ours[k]:.7g}, finite differences {slopes[k]:.7g}"


def gradcheck(
    function: Callable[..., Any],
    *inputs: Any,
    order: int = 1,
    step: float = 1e-6,
    tolerance: float = 1e-5,
) -> bool:
    """Check the gradients of ``function(*inputs)`` against central differences.

    It works in float64 on the active device, with a random gradient for each result, and tries up
    to 256 elements of each input. Every evaluation gets the same draws from ``np.random`` and the
    GPU's generator, so dropout can be checked.

    Args:
        function: Gives a Node, or Nodes in a tuple, list or dict.
        *inputs: Nodes, and arrays or lists of floats, are checked. The others, such as integer
            labels and numbers, are passed as they are. Complex ones are checked, and reported,
            with a last axis for the real and imaginary parts.
        order: 2 also checks the gradients of the gradients, through ``create_graph``.
        step: How far each element is moved.
        tolerance: The error allowed, relative to the largest slope of that input.

    Returns:
        True.

    Raises:
        AssertionError: A gradient is wrong. The message lists the inputs and their worst elements.

    Example:
        >>> rm.gradcheck(lambda a, b: np.tanh(a) @ b, np.ones((2, 3)), np.ones(3), order=2)
        True
    """
    if order not in (1, 2):
        raise ValueError(f"gradcheck: order must be 1 or 2, not {order!r}")
    for name, number in ("step", step), ("tolerance", tolerance):
        if not is_positive(number):
            raise ValueError(f"gradcheck: {name} must be a number above 0, not {number!r}")
    arrays = {k: array for k, array in enumerate(map(_as_checked, inputs)) if array is not None}
    if not arrays:
        raise ValueError("gradcheck: no input is a Node or an array of floats; pass one to check")
    host_draws, device_draws = np.random.get_state(), random.get_state() if runtime.active else None

    def rewind() -> None:
        np.random.set_state(host_draws)
        if device_draws is not None:
            random.set_state(device_draws)

    def results(variables: Sequence[Node]) -> list[Array]:
        rewind()
        given = list(inputs)
        for (k, array), x in zip(arrays.items(), variables, strict=False):
            given[k] = x[..., 0] + 1j * x[..., 1] if array.dtype.kind == "c" else x
        result = function(*given)
        nodes = trees.leaves(result, Node)
        if not nodes:
            raise TypeError(
                f"gradcheck: the function gave a {type(result).__name__}, which has no history; "
                "it must return a Node"
            )
        return list(map(_as_real, nodes))

    def gradients(variables: Sequence[Node]) -> Any:
        xs, dys = variables[: len(arrays)], variables[len(arrays) :]
        grads = _dot(results(xs), dys).grad(create_graph=True)
        found = [grads.get(x, np.zeros(x.shape)) for x in xs]
        return _dot(found, [_noise(x.shape, 2, k) for k, x in enumerate(xs)])

    point = {f"input {k}": _as_real(array) for k, array in arrays.items()}
    with config.using(precision=np.float64), modes.using(recording=True, autocast=None):
        try:
            ys = list(map(dispatch.to_value, results([Variable(x) for x in point.values()])))
            dys = [_noise(y.shape, 1, k) for k, y in enumerate(ys)]
            limits = step, tolerance, float(np.linalg.norm([np.linalg.norm(y) for y in ys]))
            which = "first"
            lines = list(_differences(lambda xs: _dot(results(xs), dys), point, *limits))
            if order == 2 and not lines:
                point |= {f"dy of result {k}": dy for k, dy in enumerate(dys)}
                which, lines = "second", list(_differences(gradients, point, *limits))
        finally:
            rewind()
    if lines:
        device = "GPU" if runtime.active else "CPU"
        advice = "Both use a random dy. A corner, like ReLU's, or float32 maths also causes this."
        title = f"gradcheck: the {which} derivative is wrong on the {device}"
        raise AssertionError("\n".join([title, *lines, advice]))
    return True
