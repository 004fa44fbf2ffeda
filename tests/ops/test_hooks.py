"""No op in the table goes round its hooks, at any size."""

import functools
from collections import Counter

import pytest

import renomlike as rm
from renomlike.core import graph

from .cases import as_tuple
from .test_ops import every_case, subclasses, variables, weighted


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each hook: by the op for forward, else by the vertex's record.

    An interceptor would not do, since a shortcut could step aside for it.
    """
    counts = Counter()

    def counted(name, hook):
        @functools.wraps(hook)
        def spy(first, *args, **kwargs):
            counts[name, first if isinstance(first, type) else identity(first, name)] += 1
            return hook(first, *args, **kwargs)

        return spy

    for op in {rm.Op, *subclasses(rm.Op)}:
        for name, hook in list(vars(op).items()):
            if name in ("_oper_cpu", "_oper_gpu") and isinstance(hook, classmethod):
                monkeypatch.setattr(op, name, classmethod(counted(name, hook.__func__)))
            elif name in ("_backward_cpu", "_backward_gpu"):
                monkeypatch.setattr(op, name, counted(name, hook))
    monkeypatch.setattr(rm.Node, "_update_diff", counted("_update_diff", rm.Node._update_diff))
    return counts


def identity(node, hook):
    """Several results share one backward call, but each has its own gradient."""
    return id(node._as_vertex() if hook == "_update_diff" else node._record)


def bypassed(op, arrays, device, calls):
    """The hooks that ran less often than the graph of one call needs."""
    calls.clear()
    loss = weighted(as_tuple(op(*variables(arrays))))
    graph.behind([loss._as_vertex()], cuts=True)  # Data that nobody holds takes no gradient.
    inner, ends, gradients = graph.behind([loss._as_vertex()])
    ops = {id(vertex._record): type(vertex) for vertex in inner}
    needed = Counter((f"_oper_{device}", op) for op in ops.values())
    needed.update((f"_backward_{device}", record) for record in ops)
    needed.update({("_update_diff", vertex): count for vertex, count in gradients.items()})
    names = {id(vertex): type(vertex) for vertex in inner + ends} | ops
    loss.grad()
    return {f"{names.get(who, who).__name__}.{hook}" for hook, who in needed - calls}


@every_case
def test_every_hook_runs(case, device, calls):
    rm.config.set(use_numba=False)  # Compiling takes long, and happens inside the hooks.
    for arrays in filter(None, [*case.inputs(), case.large_inputs]):
        assert bypassed(case.op, arrays, device, calls) == set()


def test_a_shortcut_is_noticed(calls, monkeypatch):
    def shortcut(self, context, dy):
        context.add(self._record.inputs[0], dy)

    monkeypatch.setattr(rm.exp, "backward", shortcut)
    assert bypassed(rm.exp, [1.0], "cpu", calls) == {"exp._backward_cpu", "Variable._update_diff"}
