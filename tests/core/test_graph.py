"""Recording, the backward loop, and Grads."""

import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import renomlike as rm
from renomlike.core.interception import Interceptor, intercepting
from renomlike.core.record import Results

from ..helpers import assert_close


def test_broadcasting_is_undone(device):
    a, b = rm.Variable([[1], [2]]), rm.Variable([1, 2, 4])
    grads = rm.sum(a * b).grad()
    assert_close(grads.get(a), [[7], [7]])
    assert_close(grads.get(b), [3, 3, 3])


def test_concatenate_joins_the_graph(device):
    x = rm.Variable([1, 2])
    assert_close((rm.sum(np.concatenate([x, 3 * x])) + rm.sum(x)).grad().get(x), [5, 5])


def test_a_list_of_nodes_is_stacked(device):
    a, b = rm.Variable(1.0), rm.Variable(2.0)
    assert_close(rm.sum([a * b, a, 5.0]).grad().get(a), 3)


def test_gradients_share_no_memory(device):
    """F1."""
    a, b, initial = rm.Variable([1, 1]), rm.Variable([1, 1]), np.ones(2, np.float32)
    grads = ((a + b) + a).grad(initial)
    assert_close(grads.get(a), [2, 2])
    assert_close(grads.get(b), [1, 1])
    assert_close(initial, [1, 1])


def test_editing_one_gradient_leaves_the_others():
    a, b = rm.Variable([1, 1]), rm.Variable([1, 1])
    grads = rm.sum(a + b).grad()
    grads.get(a)[...] = 5
    grads.update()
    assert_close(a, [-4, -4])
    assert_close(b, [0, 0])


def test_an_array_on_the_left_records(device):
    """F11."""
    w = rm.Variable(np.ones((3, 2)))
    assert_close(rm.sum(np.ones((4, 3)) @ w).grad().get(w), np.full((3, 2), 4))


def test_there_is_no_depth_limit():
    """F10."""
    x = y = rm.Variable(0.0)
    for _ in range(200_000):
        y = y + 1
    assert float(y.grad(detach_graph=False).get(x)) == 1
    del y  # Freeing the chain must not overflow the C stack either.


def test_a_long_chain_on_each_device(device):
    x = y = rm.Variable([0.5])
    expected, value = 1.0, 0.5
    for _ in range(400):
        y, value = rm.tanh(y), np.tanh(value)
        expected *= 1 - value**2
    assert_close(y.grad().get(x) / expected, [1], 1e-3)


def test_second_derivative_through_the_ordinary_formulas(device):
    x = rm.Variable([1.0, 2.0])
    first = rm.sum(x * x * x).grad(create_graph=True).get(x)
    assert_close(first, [3, 12])
    second = rm.sum(first).grad(create_graph=True).get(x)
    assert_close(second, [6, 12])
    assert_close(rm.sum(second).grad().get(x), [6, 6])


@pytest.mark.parametrize("size", [2, 20_000])
def test_intermediates_that_the_user_holds_have_gradients(device, size):
    x = rm.Variable(np.ones(size))
    h = x * 2 + 1
    grads = rm.sum(rm.relu(h) * 3).grad()
    assert_close(grads.get(h), np.full(size, 3))
    assert_close(h, np.full(size, 3))
    assert len(grads.variables) == 3  # With the root; the intermediates that nobody holds are gone.


@pytest.mark.parametrize("use", [lambda h: h + 1, lambda h: 2 * h - h, lambda h: h / 1])
def test_values_that_backward_does_not_read_are_freed_at_once(use):
    x = rm.Variable(np.ones(20_000))
    h = x + 1
    memory, y = weakref.ref(h._host), rm.sum(use(h))
    del h
    assert memory() is None
    assert_close(y.grad().get(x), np.ones(20_000))


def test_backward_frees_the_graph_without_the_garbage_collector(device):
    gc.disable()
    try:
        x = rm.Variable(np.ones(20_000))
        h = rm.tanh(x)
        vertex, loss = weakref.ref(h._as_vertex()), rm.sum(h * h)
        del h
        assert vertex() is not None
        grads = loss.grad()
        assert vertex() is None and loss.attrs.get_names() == [] and len(grads.variables) == 2
    finally:
        gc.enable()


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("call", [lambda f, x: f(x), rm.recompute])
def test_prepared_data_gets_a_gradient_only_if_it_is_held(device, is_held, call):
    class Counted(rm.Op):
        @staticmethod
        def forward(xp, x, w):
            return x * w

        @staticmethod
        def gradients(xp, dy, y, x, w):
            return (lambda: asked.append(True) or dy * w), (lambda: dy * x)

    asked, w, x = [], rm.Variable(3.0), rm.constant(np.ones((100, 100))).reshape(-1) / 2
    loss = call(lambda x: Counted(x, w), x).sum()
    x = x if is_held else None
    grads = loss.grad()
    assert_close(grads.get(w), 5000)
    if is_held:
        assert_close(grads.get(x), np.full(10000, 3))
    elif call is not rm.recompute:  # That holds its inputs.
        assert not asked


def test_attrs_give_the_input_that_is_held(device):
    held = rm.Node(np.ones(10000)) * 1
    assert (held * rm.Variable(2.0)).attrs._lhs is held


def test_a_graph_is_dropped_unless_kept(device):
    x = rm.Variable([3.0])
    y = x * x
    assert_close(y.grad(detach_graph=False).get(x), [6])
    assert_close(y.grad().get(x), [6])
    with pytest.warns(rm.GradientWarning, match="detach_graph=False"):
        assert y.grad().variables == {}


def test_going_through_a_freed_graph_is_loud():
    x = rm.Variable([3.0])
    shared = x * x
    first, second = shared * 2, shared * 3
    first.grad()
    with pytest.raises(ValueError, match="freed by an earlier grad.*detach_graph=False"):
        second.grad()
    with pytest.warns(rm.GradientWarning, match="detach_graph=False"):
        assert (shared * x).grad().get(x) == 9  # A node used after that is a constant.


def test_detach_graph_reaches_the_ancestors():
    x = rm.Variable([3.0])
    h = x * 2
    (h * 2).detach_graph()
    assert h.grad().get(x, None) is None


def test_wrt_visits_only_what_lies_between(device):
    seen = []

    class Seen(Interceptor):
        def backward(self, node, dy, grads, run):
            seen.append(type(node).__name__)
            run()

    w, v = rm.Variable([2.0]), rm.Variable([5.0])
    h = rm.exp(w)
    y = h * h + rm.tanh(v)
    with intercepting(Seen()):
        grads = y.grad(wrt=h)
    assert seen == ["Add", "Multiply"] and len(grads.variables) == 1
    assert_close(grads.get(h), 2 * np.exp([2]))
    both = y.grad(wrt={"w": w, "h": h})  # Nothing was freed.
    assert_close(both.get(w), 2 * np.exp([4]))
    assert_close(both.get(h), 2 * np.exp([2]))
    assert both.get(v, None) is None
    with pytest.raises(TypeError, match="wrt must hold only Nodes, not ndarray"):
        y.grad(wrt=np.ones(1))


def test_wrt_stops_at_what_is_older_than_its_target():
    old = rm.Variable([3.0]) * 2
    user = old * 1
    old.grad()  # Going behind `user` is now an error.
    x = rm.Variable([1.0])
    assert (user * x).grad(wrt=x).get(x) == 6


class Halves(rm.Op):
    """x / 2 and its square: one op with two results."""

    reads = ("y",)
    forward = staticmethod(lambda xp, x: Results([x / 2, x * x / 4]))

    @staticmethod
    def gradients(xp, dy, y, x):
        return [(0 if dy[0] is None else dy[0] / 2) + (0 if dy[1] is None else dy[1] * y[0])]


def test_several_results_share_one_backward_call(device):
    x = rm.Variable([3.0])
    half, square = Halves(x)
    assert_close((half + 2 * square).grad().get(x), [3.5])
    first = Halves(x)[1].grad(create_graph=True).get(x)  # The result that it reads was dropped.
    assert_close(first.grad().get(x), [0.5])


def test_options_cannot_change_once_recorded():
    with pytest.raises(TypeError, match="options cannot change"):
        rm.sum(rm.Variable([1.0]))._record.options["keepdims"] = True


@pytest.mark.parametrize("size", [1, 2048, 2049, 20_000])
def test_a_wrong_reads_fails_at_every_size(size):
    class Square(rm.Pointwise):
        reads = ()
        forward = staticmethod(lambda xp, x: x * x)
        gradients = staticmethod(lambda xp, dy, y, x: (lambda: 2 * x * dy,))

    with pytest.raises(TypeError, match="Unsaved"):
        rm.sum(Square(rm.Variable(np.ones(size)))).grad()


def test_initial():
    x = rm.Variable([1, 2])
    with pytest.raises(ValueError, match=r"shape \(2,\).*initial"):
        (x * 2).grad()
    with pytest.raises(ValueError, match=r"initial has shape \(3,\)"):
        (x * 2).grad(np.ones(3))
    assert_close((x * 2).grad(1).get(x), [2, 2])
    for three in np.array([3]), np.array([[3.0]]):
        assert_close(rm.sum(x * 2).grad(three).get(x), [6, 6])


def test_the_recording_rule():
    free, plain = rm.Variable([1.0]), rm.Node([2.0])
    assert (plain * 2).attrs.get_names() == []
    assert (rm.Variable([1.0], auto_update=False) * 2).attrs.get_names() == []
    y = free * plain
    assert y.attrs._lhs is free and y.attrs.get("_rhs") is plain
    grads = y.grad()
    assert grads.get(plain) == 1 and grads._auto_updates == [free]
    assert grads._refcounts == grads._backwards == {id(y): 1, id(free): 1, id(plain): 1}
    with pytest.raises(ValueError, match="no gradient reached"):
        grads.get(rm.Node(1))


def test_no_grad_is_per_thread():
    x, results = rm.Variable([1.0]), []
    with rm.no_grad():
        thread = threading.Thread(target=lambda: results.append(x * 2))
        thread.start()
        thread.join()
        assert (x * 2).grad().get(x, None) is None
    assert results[0].grad().get(x) == 2


def test_weight_decay(device):
    """F2: a decayed weight is updated too."""
    own, default, never = (rm.Variable([2.0], weight_decay=rate) for rate in (0.5, 0, None))
    rm.sum(own + default + never).grad(weight_decay=0.1).update()
    assert_close(np.concatenate([own, default, never]), [0, 0.8, 1])


def test_set_and_assigning_to_variables(device):
    a, b = rm.Variable([1.0, 1.0]), rm.Variable([1.0, 1.0])
    grads = rm.sum(a + b).grad()
    grads.set(a, np.array([2, 3]))
    grads.variables[id(b)] = grads.variables[id(b)] * 5
    grads.update(lambda gradient, node: gradient * 2)
    assert_close(a, [-3, -5])
    assert_close(b, [-9, -9])


def test_values_enter_as_precision(device):
    w = rm.Variable(np.ones((3, 2), np.float64))
    y = np.ones((4, 3), np.float64) @ w * np.float64(2) + np.arange(2)
    assert y.dtype == rm.sum(y).grad().get(w).dtype == np.float32
    assert (w.astype(np.float64) * w).dtype == np.float64


@pytest.mark.parametrize("value", ["text", None, np.ma.array([1.0], mask=[True])])
def test_what_is_not_a_number_is_refused(value):
    with pytest.raises(TypeError, match="Node: (needs numbers|got a masked array)"):
        rm.Node(value)


def test_an_input_with_no_gradient_formula_is_loud():
    class Scale(rm.Op):
        forward = staticmethod(lambda xp, x, factor: x * factor)
        gradients = staticmethod(lambda xp, dy, y, x, factor: (lambda: dy * factor,))

    x = rm.Variable(2.0)
    assert Scale(x, rm.Node(3)).grad().get(x) == 3
    with pytest.raises(TypeError, match="Scale has no gradient for its argument 2"):
        Scale(x, x).grad()


class StyleA(rm.BinOp):
    @classmethod
    def _oper_cpu(cls, lhs, rhs):
        y = np.sin(lhs)  # In a hook this is a plain, writable array.
        y[...] = rm.to_value(lhs) * rm.to_value(rhs)
        return y

    @classmethod
    def _oper_gpu(cls, lhs, rhs):
        return rm.get_gpu(lhs) * rm.get_gpu(rhs)

    def _backward_cpu(self, context, dy, **kwargs):
        lhs, rhs = self.attrs._lhs, self.attrs._rhs
        if isinstance(lhs, rm.Node):
            lhs._update_diff(context, dy * rhs, **kwargs)
        if isinstance(rhs, rm.Node):
            rhs._update_diff(context, dy * lhs, **kwargs)

    _backward_gpu = _backward_cpu


class StyleB(StyleA):
    def __new__(cls, lhs, rhs):
        return cls.calc_value(lhs, rhs)

    @classmethod
    def _oper_cpu(cls, lhs, rhs):
        node = cls._create_node(lhs * rhs)
        node.attrs._lhs, node.attrs._rhs = lhs, rhs
        return node

    _oper_gpu = _oper_cpu


@pytest.mark.parametrize("op", [StyleA, StyleB])
def test_user_ops_keep_the_values_that_they_saw(device, op):
    w, v, plain = rm.Variable([2.0]), rm.Variable([3.0]), np.array([5.0], np.float32)
    y = op(op(w, v), plain)
    assert isinstance(y, op) and float(y) == 30
    plain[0] = 0
    y.grad(detach_graph=False).update()
    grads = y.grad()
    assert_close(grads.get(w), [15])
    assert_close(grads.get(v), [10])
    assert op(rm.Node([1.0]), plain).attrs.get_names() == []
    with pytest.raises(TypeError, match="create_graph"):
        op(w, v).grad(create_graph=True)


def test_an_op_that_skips_an_input_does_not_block_it():
    """F5."""

    class First(StyleA):
        def _backward_cpu(self, context, dy, **kwargs):
            self.attrs._lhs._update_diff(context, dy)

    x = rm.Variable([1.0])
    h = x * 2
    assert (First(rm.Variable([1.0]), h) + h).grad().get(x) == 2


def test_overriding_update_diff_brings_no_recursion_back():
    class Halve(rm.UnaryOp):
        _oper_cpu = classmethod(lambda cls, arg: rm.to_value(arg))

        def _update_diff(self, context, dy, **kwargs):
            if context.add(self, dy):
                self.backward(context, context.get(self) * kwargs["factor"], **kwargs)

        def _backward_cpu(self, context, dy, **kwargs):
            self.attrs._arg._update_diff(context, dy, **kwargs)

    x = y = rm.Variable(0.0)
    for _ in range(2 * sys.getrecursionlimit()):
        y = Halve(y)
        y = y + y
    assert y.grad(factor=0.5).get(x) == 1


@pytest.mark.gpu
def test_a_cpu_only_op_does_not_move_silently(gpu):
    class Host(rm.UnaryOp):
        _oper_cpu = classmethod(lambda cls, arg: arg)

    with pytest.raises(TypeError, match="Host defines no _oper_gpu"):
        Host(rm.Variable(1.0))


def test_contributions_are_counted_under_the_nodes_that_the_user_holds(device):
    x = rm.Variable(np.ones(10_000))
    h = x * 2
    y = rm.sum(h * h)
    grads = y.grad()
    for counts in (grads._refcounts, grads._backwards):
        assert [counts[id(node)] for node in (x, h, y)] == [1, 2, 1]


def test_pytorchs_backward_names_our_way():
    loss = rm.Variable(1.0) * 2
    for arguments in (), (np.ones(()),):
        with pytest.raises(TypeError, match=r"loss\.grad\(\)\.update"):
            loss.backward(*arguments)
