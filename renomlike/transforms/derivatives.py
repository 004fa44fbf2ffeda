"""Gradients of functions, and products with their Jacobians."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..base import trees
from ..base.dtypes import is_inexact
from ..base.types import Array
from ..core import Node
from ..core.node import as_constant
from ..cuda import arrays, runtime
from ..ops.operands import operand
from .pullback import Pullback, require_apart
from .values import Outcome, as_array, as_results, require_function, transformed, without_losses

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def chosen(
    name: str, fun: Function, argnums: Argnums, args: tuple, kwargs: dict[str, object]
) -> tuple[Function, tuple]:
    """A function of one argument, which stands for those that ``argnums`` names, and its value."""
    one = isinstance(argnums, int | np.integer)
    numbers: Any = [argnums] if one else list(argnums)  # type: ignore[arg-type]
    fit = all(isinstance(n, int | np.integer) and -len(args) <= n < len(args) for n in numbers)
    if not fit or len({n % len(args) for n in numbers}) < len(numbers):
        raise TypeError(
            f"{name}: argnums is {argnums!r} but the call has {len(args)} positional arguments; "
            "name each at most once, counting from 0, and pass those by position"
        )

    others = [x for n, x in enumerate(args) if n not in numbers and n - len(args) not in numbers]
    require_apart(name, [args[number] for number in numbers], [*others, *kwargs.values()])

    def partial(values: Any) -> Any:
        given = list(args)
        for number, value in zip(numbers, [values] if one else values, strict=True):
            given[number] = value
        return fun(*given, **kwargs)

    return partial, (args[numbers[0]] if one else tuple(args[number] for number in numbers),)


def check_holomorphic(call: Pullback, holomorphic: bool) -> None:
    ends = trees.leaves((call.inputs, call.outputs), np.ndarray) if holomorphic else ()
    if any(end.dtype.kind != "c" for end in ends):
        raise TypeError(
            f"{call.name}: holomorphic=True needs complex arguments and results, not "
            f"{sorted({str(end.dtype) for end in ends})}; leave it out for real ones"
        )


def _scalar(call: Pullback, holomorphic: bool) -> Node:
    y = call.outputs
    if not isinstance(y, np.ndarray) or y.shape != ():
        kind = f"an array of shape {y.shape}" if isinstance(y, np.ndarray) else type(y).__name__
        raise TypeError(
            f"{call.name}: the function must give a scalar, not {kind}; sum it, use rm.jacobian, "
            "or pass has_aux=True for extra results"
        )
    check_holomorphic(call, holomorphic)
    if not is_inexact(y.dtype) or (y.dtype.kind == "c" and not holomorphic):
        raise TypeError(
            f"{call.name}: the function must give a real float, not {y.dtype}; for a complex one "
            "take its real part or pass holomorphic=True"
        )
    return y  # type: ignore[return-value]


def _value_and_grad(
    name: str, fun: Function, argnums: Argnums, has_aux: bool, holomorphic: bool
) -> Function:
    require_function(name, fun)

    def run(args: tuple, kwargs: dict[str, Any]) -> Outcome:
        call = Pullback(name, *chosen(name, fun, argnums, args, kwargs), has_aux)
        y = _scalar(call, holomorphic)
        found = call([as_constant(arrays.one(y.dtype, runtime.active))], once=True)
        (gradients,) = trees.unflatten(call.inputs, found, Node)
        y, aux, gradients = call.results((y, call.aux, gradients))
        if name == "grad":
            return call.outcome((gradients, aux) if has_aux else gradients, y)
        return call.outcome(((y, aux) if has_aux else y, gradients), y)

    return transformed(name, fun, run)


def grad(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """The function that gives the gradient of a function with a scalar result.

    Args:
        fun: Its arguments may be numbers, arrays, Models, and lists, tuples and dicts of those.
            A gradient is nested as its argument is. A Model's is a dict, like its `parameters`.
        argnums: The position of the argument, or a tuple of positions for a tuple of gradients.
        has_aux: ``fun`` gives a pair, whose second item is returned after the gradient.
        holomorphic: Allow a complex result, which you promise is holomorphic.

    Example:
        >>> rm.grad(lambda x: np.sum(x**3))(np.array([1.0, 2.0]))
        array([ 3., 12.])
    """
    return _value_and_grad("grad", fun, argnums, has_aux, holomorphic)


def value_and_grad(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """As `grad`, but it gives ``(value, gradient)``, or ``((value, aux), gradient)``.

    Example:
        >>> rm.value_and_grad(lambda x: x * x)(3.0)
        (array(9.), array(6.))
    """
    return _value_and_grad("value_and_grad", fun, argnums, has_aux, holomorphic)


def _matched(name: str, what: str, given: object, like: object) -> list[Array]:
    """One array for each array in ``like``, of its shape and at least its type."""
    matched = []
    for value, model in zip(
        trees.along(f"{name}: {what}", given, like), trees.leaves(like), strict=True
    ):
        if model is None:
            continue
        array = value if isinstance(value, Node) else operand(value)
        if array.shape != model.shape or (array.dtype.kind == "c" and model.dtype.kind != "c"):
            raise ValueError(
                f"{name}: one of the {what} is {array.dtype} {array.shape} but belongs to "
                f"{model.dtype} {model.shape}; give each the shape and type of its value"
            )
        fits = array.dtype == model.dtype or not is_inexact(model.dtype)
        matched.append(as_array(name, array if fits else array.astype(model.dtype)))
    return matched


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple:
    """Run a function, and give its result and its pullback; with ``has_aux``, then the extras.

    The pullback takes a gradient that is nested as the result is, and gives a tuple with the
    gradient of each of ``primals``. It may be called many times.

    Example:
        >>> y, pullback = rm.vjp(np.square, np.array([1.0, 2.0]))
        >>> pullback(np.array([1.0, 10.0]))
        (array([ 2., 40.]),)
    """
    require_function("vjp", fun)

    def run() -> Outcome:
        call = Pullback("vjp", fun, primals, has_aux)

        def pullback(cotangents: Any) -> tuple:
            given = _matched("vjp", "cotangents", cotangents, call.outputs)
            gradients = trees.unflatten(call.inputs, call(given), Node)
            return as_results(gradients, call.keeps_history(given))

        y, aux = call.results((call.outputs, call.aux))
        return call.outcome((y, pullback, aux) if has_aux else (y, pullback), y)

    return without_losses("vjp", run)


def transposed(call: Pullback) -> Pullback:
    """The pullback of a pullback, which is linear: it takes tangents forwards through the call."""
    outputs = trees.leaves(call.outputs, np.ndarray)
    rng = np.random.default_rng(0) if call.checks_gradients() else None

    def point(y: Array) -> Array:
        if rng is None:
            return as_constant(arrays.zeros(y.shape, y.dtype, runtime.active))
        return as_array(call.name, rng.standard_normal(y.shape)).astype(y.dtype)

    anywhere = [point(y) if is_inexact(y.dtype) else None for y in outputs]
    with np.errstate(all="ignore"):  # Nothing reads the values that this point leads to.
        return Pullback(call.name, call, (anywhere,), has_aux=False)


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple:
    """A function's result, and its derivative in one direction; with ``has_aux``, then the extras.

    Args:
        fun: The function.
        primals: A tuple or list of its arguments.
        tangents: The direction, nested and shaped as ``primals`` is.
        has_aux: ``fun`` gives a pair, whose second item is not differentiated.

    Example:
        >>> rm.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0))
        (array(6.), array(3.))
    """
    require_function("jvp", fun)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp: primals and tangents must be tuples; write rm.jvp(f, (x,), (v,))")

    def run() -> Outcome:
        call = Pullback("jvp", fun, tuple(primals), has_aux)
        given = _matched("jvp", "tangents", tangents, call.inputs)
        found = iter(as_results(transposed(call)(given), call.keeps_history(given)))
        slopes = trees.map_leaves(
            lambda y: next(found) if is_inexact(y.dtype) else np.zeros(y.shape),
            call.outputs,
            np.ndarray,
        )
        y, aux = call.results((call.outputs, call.aux))
        return call.outcome((y, slopes, aux) if has_aux else (y, slopes), y)

    return without_losses("jvp", run)
