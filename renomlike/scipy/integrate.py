"""``scipy.integrate``: ordinary differential equations, differentiated by the adjoint method.

The adjoint equation runs backwards along an interpolant of the solution, and the derivative of
that is the equation of the tangents, which runs forwards. So no equation is solved against its
stable direction, as it would be if the state were recovered by going back in time.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import config
from ..base import trees
from ..base.types import Array, Thunks
from ..core import Node, Op, dispatch, modes
from ..cuda import arrays, runtime
from ..ops.external import scipy_module
from ..ops.operands import inexact, operand, raw
from ..transforms.derivatives import jvp, vjp
from ..transforms.values import as_array
from ._closure import Closure, Unlisted
from ._plain import has_nodes, others

__all__ = ["odeint", "solve_ivp"]
__getattr__ = others("integrate")
_TOLERANCE = 1.49012e-8  # SciPy's default.
_FEW = 100  # Unknowns, whose full Jacobian costs little.
_FEW_STEPS, _STRIDE = 20, 10
_MOST_STEPS = 100_000  # Between two times. The forward pass has shown that there is a solution.


def _by_odeint(slope: Callable, y0: Array, t: Array, options: dict[str, Any]) -> tuple[Array, Any]:
    return scipy_module("integrate").odeint(slope, y0, t, **options | {"full_output": True})


@dataclasses.dataclass
class _System:
    """An equation, and how to solve it.

    Attributes:
        slope: ``slope(y, t, p)`` for the vectors of the state and of the parameters.
        options: Those of SciPy's ``odeint``.
        check: Raises if the function no longer is what the forward pass solved.
        solver: Gives the solution at the times, and `info`.
        info: SciPy's account of the last solution.
    """

    slope: Callable[[Array, Any, Array], Array]
    options: dict[str, Any]
    check: Callable[[], None]
    solver: Callable[..., tuple[Array, Any]] = _by_odeint
    info: dict[str, Any] = dataclasses.field(default_factory=dict)

    def on_host(self, p: Array, y: Array, t: float) -> Array:
        """The slope from plain arrays, on which the function runs as quickly as under SciPy."""
        return dispatch.to_value(self.slope(y.copy(), t, p.copy()))

    def tolerances(self) -> dict[str, float]:
        given = {name: self.options.get(name) for name in ("rtol", "atol")}
        return {name: _TOLERANCE if v is None else np.min(v) for name, v in given.items()}

    def with_tangents(self) -> "_System":
        """The state and the parameters, each followed by its tangent."""

        def slope(y: Array, t: Any, p: Array) -> Array:
            primals, tangents = zip(np.split(y, 2), np.split(p, 2), strict=True)
            return np.concatenate(jvp(lambda y, p: self.slope(y, t, p), primals, tangents))

        kept = {name: self.options[name] for name in self.options.keys() & {"hmax", "ml", "mu"}}
        return _System(slope, self.tolerances() | kept | {"mxstep": _MOST_STEPS}, self.check)


@contextlib.contextmanager
def _solving(*values: Array) -> Iterator[list[Array]]:
    """The values as SciPy's solver takes them. Their function's ops are no part of our graph."""
    runtime.refuse_in_capture("solves a differential equation, in steps that the values choose")
    with config.using(precision=np.float64), modes.using(interceptors=(), in_backward=False):
        yield [np.asarray(arrays.to_device(x, False), np.float64) for x in values]


class Odeint(Op):
    @staticmethod
    def forward(xp: ModuleType, y0: Array, t: Array, p: Array, system: _System) -> Array:
        with _solving(y0, t, p) as (start, times, parameters):
            slope = functools.partial(system.on_host, parameters)
            y, system.info = system.solver(slope, start, times, system.options)
        return arrays.to_device(y.astype(y0.dtype), xp is not np)

    @staticmethod
    def gradients(
        xp: ModuleType, dy: Array, y: Array, y0: Array, t: Array, p: Array, system: _System
    ) -> Thunks:
        system.check()
        both = functools.cache(lambda: Adjoint.on(y0, t, p, dy, system=system))

        def dt() -> Array:
            # A later start moves the whole solution back along its first slope.
            weights = xp.concatenate([dy[:1] - both()[: len(y0)], dy[1:]])
            states, times, parameters = (as_array("odeint", x) for x in (y, t, p))
            slopes = [system.slope(*each, parameters) for each in zip(states, times, strict=True)]
            stack = as_array("odeint", np.stack(slopes))
            return (weights * (stack if isinstance(dy, Node) else raw(stack))).sum(1)

        return (lambda: both()[: len(y0)]), dt, (lambda: both()[len(y0) :])


class Adjoint(Op):
    """The gradients of ``y0`` and ``p`` in one vector, given those of the solution."""

    @staticmethod
    def forward(
        xp: ModuleType, y0: Array, t: Array, p: Array, weights: Array, system: _System
    ) -> Array:
        with _solving(y0, t, p, weights) as values:
            return arrays.to_device(_adjoint(system, *values).astype(y0.dtype), xp is not np)

    @staticmethod
    def gradients(
        xp: ModuleType,
        dy: Array,
        y: Array,
        y0: Array,
        t: Array,
        p: Array,
        weights: Array,
        system: _System,
    ) -> Thunks:
        n, larger = len(y0), system.with_tangents()
        inputs = xp.concatenate([y0, dy[:n]]), t, xp.concatenate([p, dy[n:]])
        path = Odeint.on(*inputs, system=larger)
        on_tangents = xp.concatenate([0 * weights, weights], 1)
        dy0, dt, dp = Odeint.gradients(xp, on_tangents, path, *inputs, larger)
        assert dy0 and dp
        return (lambda: dy0()[:n]), dt, (lambda: dp()[: len(p)]), (lambda: path[:, n:])


def _solution(*problem: Any, **options: object) -> Any:
    path = scipy_module("integrate").solve_ivp(*problem, **options)
    if not path.success:
        raise ValueError(f"solve_ivp: there is no gradient, as the solver failed: {path.message}")
    return path


def _adjoint(system: _System, y0: Array, t: Array, p: Array, weights: Array) -> Array:
    n, integrate = len(y0), scipy_module("integrate")
    state, scale = np.zeros(n + len(p)), np.abs(weights[1:]).max(initial=0)
    if not np.isfinite(scale):
        return state + np.nan
    if scale == 0 or t[0] == t[-1]:
        return np.concatenate([weights.sum(0), state[n:]])
    longest, tolerances = system.options.get("hmax", 0.0), system.tolerances()
    below, above = map(system.options.get, ("ml", "mu"))
    is_full = below is None and above is None
    path = _solution(
        lambda t, y: system.on_host(p, y, t),
        t[[0, -1]],
        y0,
        "LSODA",
        dense_output=True,
        lband=below,
        uband=above,
        max_step=longest or np.abs(np.diff(t)).max(),
        **tolerances,
    )
    tolerances["atol"] = min(tolerances.values())  # The given one is in the units of the state.

    @functools.lru_cache(maxsize=1)  # The solver corrects each step at one time.
    def pullback_at(t: float) -> Callable[[Array], tuple[Array, Array]]:
        return vjp(lambda y, p: system.slope(y, t, p), path.sol(t), p)[1]

    def slope(t: float, state: Array) -> Array:
        return -np.concatenate(pullback_at(t)(state[:n]))

    def solved(state: Array, span: Array) -> Array:
        steps = path.t[(path.t > span.min()) & (path.t < span.max())]
        if path.njev or len(steps) > _FEW_STEPS:
            # It stops where the solution did, or it could step over a pulse that a parameter
            # drives. SciPy follows several stops only if they rise.
            sign = np.sign(span[1] - span[0])
            stops = sign * np.array([span[0], *steps[-_STRIDE:_STRIDE:-_STRIDE], span[1]])
            # Nothing depends on the parameters' gradients, so a stiff solver needs only a band.
            ml, mu = (n - 1, n - 1) if is_full else (above, below)
            how = {"ml": ml, "mu": mu, "hmax": longest, "mxstep": _MOST_STEPS, **tolerances}
            return integrate.odeint(
                lambda y, t: sign * slope(sign * t, y), state, stops, tcrit=stops[1:], **how
            )[-1]
        # LSODA would spend most of its calls on starting, which a Runge-Kutta method need not.
        how = {"first_step": np.ptp(span), "max_step": longest or np.inf, **tolerances}
        return _solution(slope, span, state, "DOP853" if len(steps) > 1 else "RK45", **how).y[:, -1]

    for i in range(len(t) - 1, 0, -1):
        state[:n] += weights[i] / scale  # The tolerances are for values near 1.
        if t[i] != t[i - 1] and state[:n].any():
            state = solved(state, t[[i, i - 1]])
    return state * scale + np.pad(weights[0], (0, len(p)))


def _system(function: Callable[..., Any], closure: Closure, options: dict[str, object]) -> _System:
    """The user's function, with all the Nodes that it uses cut from one vector."""
    shapes = [node.shape for node in closure.nodes]
    edges = list(itertools.accumulate((node.size for node in closure.nodes), initial=0))
    samples: list[Any] = []  # Of calls 1, 2, 4, 8 and so on in the forward pass.
    calls: Iterator[int] = itertools.count(1)

    def slope(y: Array, t: Any, p: Array) -> Array:
        parts = [p[a:b].reshape(s) for a, b, s in zip(edges, edges[1:], shapes, strict=False)]
        result = np.ravel(inexact(closure.run(lambda: function(y, t), parts)))
        if result.shape != y.shape:
            raise ValueError(f"{closure.name}: func gave {result.size} values for a y0 of {y.size}")
        result = as_array("odeint", result)
        if next(calls).bit_count() == 1:
            samples.append(((y, t, p), np.array(dispatch.to_value(result)), closure.used))
        return result

    def check() -> None:
        nonlocal calls
        calls = itertools.repeat(0)
        for given, expected, used in samples:
            with _solving():
                values = dispatch.to_value(slope(*given))
            if closure.used != used or not np.allclose(values, expected, 1e-5, 0, equal_nan=True):
                raise ValueError(
                    f"{closure.name}: func gives other results in the backward pass than it gave "
                    "in the forward pass; pass what changes in args"
                )

    return _System(slope, options, check)


def _differentiable(
    closure: Closure,
    func: Callable[..., Any],
    y0: ArrayLike,
    t: ArrayLike,
    args: tuple,
    options: dict[str, Any],
    solver: Callable[..., tuple[Array, Any]] = _by_odeint,
) -> tuple[Node, Any]:
    """The solution for ``func(y, t, *args)`` as a Node, and SciPy's account of it."""
    start, times = np.atleast_1d(operand(y0)), operand(t)
    if start.ndim != 1 or times.ndim != 1 or not times.size:
        raise ValueError(
            f"{closure.name}: y0 is {start.shape} and t is {times.shape}; give two vectors"
        )
    for node in trees.leaves(args, Node):
        closure.add(node)
    # Backward calls the function again, by when the caller may have written to the arrays.
    kept = trees.map_leaves(lambda x: x if isinstance(x, Node) else x.copy(), args, np.ndarray)
    while True:
        system = _system(lambda y, t: func(y, t, *closure.swapped(kept)), closure, options)
        system.solver, p = solver, np.concatenate([np.zeros(0), *map(np.ravel, closure.nodes)])
        with contextlib.suppress(Unlisted):  # Then it begins again, with one more parameter.
            return Odeint.apply(start, times, p, system=system), system.info


def _on_values(closure: Closure, func: Callable[..., Any]) -> Callable[..., Any]:
    """The function as SciPy takes it. It raises `Unlisted` if it closes over history."""
    return lambda *given: dispatch.to_values(closure.run(lambda: func(*given), ()))


def odeint(
    func: Callable[..., Any],
    y0: ArrayLike,
    t: ArrayLike,
    args: tuple = (),
    *more: object,
    **options: object,
) -> Any:
    """The solution of ``dy/dt = func(y, t, *args)`` at the times t, of shape (len(t), len(y0)).

    It differentiates in ``y0``, ``t``, the Nodes in ``args`` and those that ``func`` closes over,
    such as a model's weights. ``func`` returns an array or a list; ``np.array([a, b])`` would drop
    their history. The other arguments are SciPy's, whose solver takes the steps, in float64.

    Example:
        >>> decay = lambda rate: odeint(lambda y, t: -rate * y, 1.0, [0, 2])[-1, 0]
        >>> rm.grad(decay)(0.0).round(4)
        np.float64(-2.0)
    """
    theirs = scipy_module("integrate").odeint
    names = list(inspect.signature(theirs).parameters)[4:]
    options |= dict(zip(names, more, strict=False))
    if not isinstance(args, tuple):
        raise TypeError(f"odeint: args is a {type(args).__name__}; give a tuple, such as (rate,)")
    closure = Closure("odeint")
    if not has_nodes(y0, t, args):
        with contextlib.suppress(Unlisted):
            return theirs(_on_values(closure, func), y0, t, args, **options)
    time_first, _ = options.pop("tfirst", False), options.pop("Dfun", None)
    slope = (lambda y, t, *rest: func(t, y, *rest)) if time_first else func
    y, info = _differentiable(closure, slope, y0, t, args, options)
    return (y, info) if options.get("full_output") else y


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: ArrayLike,
    method: Any = "RK45",
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: tuple | None = None,
    **options: Any,
) -> Any:
    """SciPy's result for ``dy/dt = fun(t, y, *args)``, whose ``y`` differentiates as in `odeint`.

    ``y0`` may be complex. With Nodes there can be no ``events`` or ``dense_output``, and the
    tolerances default to `odeint`'s.

    Example:
        >>> decay = lambda rate: solve_ivp(lambda t, y: -rate * y, (0, 2), [1.0]).y[0, -1]
        >>> rm.grad(decay)(0.0).round(4)
        np.float64(-2.0)
    """
    theirs, closure = scipy_module("integrate").solve_ivp, Closure("solve_ivp")
    if not has_nodes(t_span, y0, t_eval, args):
        with contextlib.suppress(Unlisted):
            given = t_span, y0, method, t_eval, dense_output, events, vectorized, args
            return theirs(_on_values(closure, fun), *given, **options)
    if dense_output or events is not None:
        raise TypeError(
            "solve_ivp: events and dense_output cannot be differentiated; give the times in t_eval"
        )
    (first, last), start, rest = t_span, operand(y0), () if args is None else tuple(args)
    in_pairs = start.dtype.kind == "c"
    options.pop("jac", None)
    # At SciPy's rtol of 1e-3 the gradient of a fit to a few cycles can have the wrong sign.
    options = {"rtol": _TOLERANCE, "atol": _TOLERANCE} | options

    def slope(y: Array, t: Any, *rest: object) -> Array:
        y = _complex(y) if in_pairs else y
        rates = np.ravel(inexact(fun(t, y[:, None] if vectorized else y, *rest)))
        return np.concatenate([rates.real, rates.imag]) if in_pairs else rates

    def solver(slope: Callable, y0: Array, t: Array, _: object) -> tuple[Array, Any]:
        if t[0] == t[-1]:
            return np.tile(y0, (len(t), 1)), {}
        path = _solution(lambda t, y: slope(y, t), t[[0, -1]], y0, method, t[1:], **options)
        return np.concatenate([y0[None], path.y.T]), path

    start = np.concatenate([start.real, start.imag]) if in_pairs else start
    if t_eval is None:  # The solver chooses the times, which but for the ends are constants.
        span, values = dispatch.to_values((np.stack([first, last]), start))
        with _solving(), modes.using(recording=False):
            steps = _solution(
                lambda t, y: dispatch.to_value(slope(y, t, *rest)), span, values, method, **options
            ).t
        t_eval = np.hstack([first, steps[1:-1], last])
    longest = np.nan_to_num(options.get("max_step", 0.0), posinf=0.0)
    for_backward = {"rtol": options["rtol"], "atol": options["atol"], "hmax": longest}
    if start.size > _FEW:
        for_backward["ml"], for_backward["mu"] = _band(method, options)
    times = np.hstack([first, operand(t_eval)])
    y, path = _differentiable(closure, slope, start, times, rest, for_backward, solver)
    rows = _complex(y[1:].T) if in_pairs else y[1:].T
    return scipy_module("optimize").OptimizeResult(path, success=True, t=times[1:], y=rows)


def _band(method: object, options: dict[str, Any]) -> tuple[int | None, int | None]:
    """How many diagonals of the Jacobian backward needs, below and above the main one."""
    if method in ("RK23", "RK45", "DOP853"):  # The equation is not stiff, and may be very large.
        return 0, 0
    if (pattern := options.get("jac_sparsity")) is None:
        return options.get("lband"), options.get("uband")
    offsets = np.subtract(*scipy_module("sparse").coo_array(pattern).nonzero())
    return int(offsets.max(initial=0)), int(-offsets.min(initial=0))


def _complex(halves: Array) -> Array:
    return halves[: len(halves) // 2] + 1j * halves[len(halves) // 2 :]
