"""Updating on the GPU: all parameters in a launch or two, with no wait for the device."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..base.types import Array
from ..core import Node, Variable
from ..cuda import runtime
from ..cuda.kernels import multi_tensor
from ..cuda.kernels.multi_tensor import Settings, Tensor, Tensors
from ..cuda.lowering import fusion
from ..cuda.lowering.scalars import code_of
from ..cuda.runtime import compiler, cupy
from ..expr.trace import Symbol
from . import formulas
from .state import arrangement_of

if TYPE_CHECKING:
    from .rule_optimizer import RuleOptimizer

_MOST_PLANS = 16


def _forms(nodes: Sequence[Node]) -> list[Any]:
    """What can give a Variable other device arrays without `runtime.epoch` changing."""
    forms = [node._forms for node in nodes if isinstance(node, Variable)]
    return [(f.arrangement, f.low is None or (f.low.data.ptr, f.low.dtype)) for f in forms]


class _Plan:
    """The launches for one list of parameters, valid while they live and none of them moves."""

    def __init__(self, nodes: Sequence[Node], describe: Callable[[Any], Tensor]) -> None:
        self.tensors = Tensors([describe(node) for node in nodes])
        self.epoch, self.forms = runtime.epoch, _forms(nodes)
        self.settings: Any = None
        self.dead: list[Any] = []  # The id of a dead Variable may be given to a new one.
        self._references = [weakref.ref(node, self.dead.append) for node in nodes]


def _plan(
    owner: object, job: str, nodes: Sequence[Node], describe: Callable[[Any], Tensor]
) -> _Plan:
    plans = vars(owner).setdefault("_plans", {})
    key = (job, *map(id, nodes))
    plan = plans.get(key)
    if plan is None or plan.epoch != runtime.epoch or plan.dead or plan.forms != _forms(nodes):
        if plan is None and len(plans) >= _MOST_PLANS:
            del plans[next(iter(plans))]
        plan = plans[key] = _Plan(nodes, describe)
    return plan


def _bare(node: Node) -> Tensor:
    return Tensor(node.shape, node.dtype, arrangement_of(node))


@functools.cache
def rule_macros(kind: Any, count: int, step_only: bool, stochastic: bool) -> str:
    """The rule of an optimizer class, with ``count`` numbers in each row, as C."""
    limit, coupled, decoupled, *own = (Symbol(f"T(row[{j}])") for j in range(2, count))
    prepared = Symbol("clip"), limit, coupled, decoupled, *kind._at_step(Symbol("t"), *own)
    names = tuple(Symbol(f"h{j}") for j in range(len(prepared)))
    old = tuple(Symbol(f"state[{slot}][k]") for slot in range(kind._slots))
    w, g = Symbol("w[k]"), Symbol("g[k]")
    step, new = formulas.descend(kind._rule, w, g, old, names[4:], names[:4], formulas.ALL_EXTRAS)
    rule = [f"steps[k] = {code_of(step)};"]
    rule += [f"const T next{slot} = {code_of(value)};" for slot, value in enumerate(new)]
    rule += [f"{code_of(value)} = next{slot};" for slot, value in enumerate(old)]
    return compiler.define(
        **{"CLIP_FACTOR(a, b)": code_of(formulas.clip_factor(Symbol("a"), Symbol("b")))},
        PREPARE=" ".join(f"const T h{j} = {code_of(value)};" for j, value in enumerate(prepared)),
        RULE=" ".join(rule),
        SLOTS=kind._slots,
        STEP_ONLY=int(step_only),
        STOCHASTIC="(W_BYTES == 2)" if stochastic else 0,
    )


def _settings(opt: "RuleOptimizer", plan: _Plan) -> Settings:
    # All host work of a replay comes before its launch, so each captured update has its own.
    if runtime.capturing():
        name = f"a setting of {type(opt).__name__}"
        runtime.local.watch.settings.append((name, opt._settings, opt._settings()))
        return Settings(len(opt._groups) + 1)
    plan.settings = plan.settings or Settings(len(opt._groups) + 1)
    return plan.settings


def update(
    opt: Any, nodes: Sequence[Any], gradients: Sequence[Array], summed: bool, scaler: Any
) -> None:
    def describe(node: Any) -> Tensor:
        weight = node._device_value()
        if weight.device.id != cupy.cuda.runtime.getDevice():
            raise ValueError(
                f"update: a Variable {node.shape} is on GPU {weight.device.id}, which is not the "
                f"current one; update it inside `with rm.cuda.use_device({weight.device.id})`"
            )
        state = opt._states.state(node, opt._slots).on_device(node)
        arrays = weight, node._forms.low, state.memory
        return Tensor(node.shape, node.dtype, state.arrangement, *arrays, opt._group_of(node))

    rows = opt._rows()
    plan = _plan(opt, "update", nodes, describe)
    settings, tensors = _settings(opt, plan), plan.tensors
    factor, _alive = tensors.bind(gradients)
    guarded = scaler is not None
    norm = tensors.norm(factor, 2.0) if guarded or rows[0][1] < math.inf else None
    # The plan has put the weights on the device, so only a captured step needs the long way.
    begin_write = Variable._begin_device_write if runtime.local.watch else Variable._move_ahead
    for node in nodes:
        begin_write(node)

    # Nothing is allocated from here on, so running out of memory changes no weight.
    def begin() -> None:
        settings.refresh(opt._rows())
        opt._advance()

    runtime.each_step(begin)
    macros = rule_macros(opt.__class__, len(rows[0]), False, bool(opt._stochastic_rounding))
    tensors.launch("update", macros, factor, settings.array, norm, int(guarded), int(summed))
    if guarded:
        scaler._adjust_on_device(norm, settings.array)


def step(opt: Any, node: Node, gradient: Array) -> Array:
    """Advance one node's state and return its step, leaving the node as it is."""
    rows, state = opt._rows(due=True), opt._states.state(node, opt._slots).on_device(node)
    arrangement = state.arrangement
    memory = fusion.dense(arrangement.to_memory(fusion.force(node._device_value())))
    weight = arrangement.from_memory(memory)
    result = arrangement.from_memory(cupy.empty(memory.shape, state.memory.dtype))
    arrays = weight, result, state.memory
    tensors = Tensors([Tensor(node.shape, node.dtype, arrangement, *arrays, opt._group_of(node))])
    settings = _settings(opt, _plan(opt, "step", (), _bare))
    factor, _alive = tensors.bind([gradient])
    runtime.each_step(lambda: settings.refresh(opt._rows(due=True)))
    macros = rule_macros(opt.__class__, len(rows[0]), True, False)
    tensors.launch("update", macros, factor, settings.array, None, 0, 0)
    return result


def accumulate(
    opt: "RuleOptimizer", nodes: Sequence[Node], gradients: Sequence[Array], share: float
) -> None:
    def describe(node: Node) -> Tensor:
        return _bare(node)._replace(state=opt._sums.state(node, 1).on_device(node).memory)

    tensors = _plan(opt, "accumulate", nodes, describe).tensors
    factor, _alive = tensors.bind(gradients)
    tensors.launch("accumulate", "", factor, share)


def norm(owner: object, nodes: Sequence[Node], gradients: Sequence[Array], order: float) -> Array:
    tensors = _plan(owner, "norm", nodes, _bare).tensors
    factor, _alive = tensors.bind(gradients)
    return tensors.norm(factor, order)


def clip(gradients: Sequence[Array], norm: Array, threshold: float) -> list[Array]:
    factor = fusion.force(fusion.defer(formulas.clip_factor, (norm, threshold), (), norm.dtype))
    on_device = [g if runtime.on_device(g) else runtime.upload(g) for g in gradients]
    return multi_tensor.scaled(on_device, factor)
