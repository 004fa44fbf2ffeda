"""Random programs that run on Nodes and, in step, on NumPy arrays that are moved both ways.

NumPy's values are the reference on either device, and their differences are that for gradients.
"""

import contextlib
import dataclasses
import itertools
import math
import operator
import warnings

import numpy as np

import renomlike as rm

from ..helpers import assert_close

STEP = 1e-6
# Older NumPy only deprecates an index that is out of bounds, if the result is empty.
MISFITS = (ValueError, IndexError, ZeroDivisionError, DeprecationWarning)


class Product(rm.BinOp):
    """An op in ReNom's style, for equal shapes."""

    @classmethod
    def _oper_cpu(cls, lhs, rhs):
        return rm.to_value(lhs) * rm.to_value(rhs)

    _oper_gpu = _oper_cpu

    def _backward_cpu(self, context, dy, **kwargs):
        for one, other in (self.attrs._lhs, self.attrs._rhs), (self.attrs._rhs, self.attrs._lhs):
            one._update_diff(context, dy * rm.to_value(other))

    def _backward_gpu(self, context, dy, **kwargs):
        self._backward_cpu(context, dy.new_array())


class Sine(rm.Op):
    reads = ("x",)

    @staticmethod
    def forward(xp, x):
        return xp.sin(x)

    @staticmethod
    def gradients(xp, dy, y, x):
        return (lambda: dy * xp.cos(x),)


def axis(x, k):
    return k % x.ndim


def pattern(x):
    return np.cos(np.arange(x.size)).reshape(x.shape)


def updated(a, index, values, add=False):
    if isinstance(a, rm.Node):
        return (rm.index_add if add else rm.index_set)(a, index, values)
    (np.add.at if add else operator.setitem)(a, index, values)
    return a


def renom_product(a, b, k):
    b = np.broadcast_to(b, a.shape) if b.shape != a.shape else b
    return Product(a, b) if isinstance(a, rm.Node) else a * b


def eigh(a, k):
    """An op with several results, on a matrix whose eigenvalues lie apart."""
    if a.ndim != 2 or not 0 < len(a) < 9:
        raise ValueError
    return np.linalg.eigh(np.tanh(a @ a.T) + np.diag(3.0 * np.arange(len(a))))[k % 2] ** 2


# Each takes earlier values and a number from 0 to 5.
UNARY = {
    "square": lambda a, k: a * a,
    "tanh": lambda a, k: np.tanh(a),
    "transpose": lambda a, k: a.T,
    "ravel": lambda a, k: a.ravel(),
    "reshape": lambda a, k: a.reshape(a.shape[::-1]),
    "new_axis": lambda a, k: np.expand_dims(a, k % (a.ndim + 1)),
    "broadcast": lambda a, k: np.broadcast_to(a, (k % 3, *a.shape)),
    "slice": lambda a, k: a[..., k % 2 :: (2, -1, 1)[k % 3]],
    "row": lambda a, k: a[k % len(a)] if a.ndim else a[()],
    "rows": lambda a, k: sum((a[i] * i for i in range(min(a.shape[0], 9))), a[-1]),
    "pick": lambda a, k: a[[0, -1, 0]],
    "mask": lambda a, k: a[pattern(a) > 0],
    "roll": lambda a, k: np.roll(a, k - 2, axis(a, k)),
    "pad": lambda a, k: np.pad(a, (k % 2, 1)),
    "split": lambda a, k: np.array_split(a, 2, axis(a, k))[k % 2],
    "sum": lambda a, k: a.sum(axis(a, k), keepdims=k > 2),
    "centre": lambda a, k: a - a.sum(axis(a, k), keepdims=True) / 3,
    "max": lambda a, k: a.max(axis(a, k), keepdims=k > 2),
    "sort": lambda a, k: np.sort(a, axis(a, k)),
    "cumsum": lambda a, k: a.cumsum(axis(a, k)),
    "prod": lambda a, k: np.cos(a).prod(axis(a, k)),
    "softmax": lambda a, k: np.exp(a) / np.exp(a).sum(-1, keepdims=True),
    "eigh": eigh,
    "astype": lambda a, k: a.astype(np.float64),
    "users_op": lambda a, k: Sine(a) if isinstance(a, rm.Node) else np.sin(a),
}
BINARY = {
    "add": lambda a, b, k: a + b,
    "subtract": lambda a, b, k: k - a - 0.5 * b,
    "multiply": lambda a, b, k: a * b,
    "divide": lambda a, b, k: a / (1 + b**2),
    "+=": lambda a, b, k: operator.iadd(a, b),
    "*=": lambda a, b, k: operator.imul(a, b),
    "logaddexp": lambda a, b, k: np.logaddexp(a, b),
    "maximum": lambda a, b, k: np.maximum(a, b + 0.123),
    "where": lambda a, b, k: np.where(pattern(a) > 0, a, b),
    "where_positive": lambda a, b, k: np.where(a > 0.123, a, 0.1 * b),
    "times_mask": lambda a, b, k: a * (b > 0.123) + b,
    "set": lambda a, b, k: updated(a, -1, np.sum(b)),
    "add_at": lambda a, b, k: updated(a, [0, 0], b, add=True),
    "concatenate": lambda a, b, k: np.concatenate([a, b, a], axis(a, k)),
    "stack": lambda a, b, k: np.stack([a, b], k % (a.ndim + 1)),
    "matmul": lambda a, b, k: a @ b.T,
    "outer": lambda a, b, k: a[..., None] * b[..., None, :],
    "renom_op": renom_product,
}
OPS = UNARY | BINARY


@dataclasses.dataclass(eq=False)
class Value:
    """A Node; NumPy's values for it, as they are and moved each way; and the steps behind it."""

    node: rm.Node
    plain: list
    history: frozenset = frozenset()


class Program:
    """Makes up its statements as it runs them. ``log`` says what they were."""

    def __init__(self, seed, side=3):
        self.rng, self.log = np.random.default_rng(seed), [f"seed {seed}, side {side}"]
        self.most = max(200, 2 * side**2)
        self.values, self.variables = [], []
        self.freed, self.renom_ops = set(), set()
        whole = [side, side] if side > 3 else self.rng.integers(1, 4, self.rng.integers(1, 4))
        for _ in range(self.rng.integers(1, 4)):
            shape = [1 if self.chance(0.15) else n for n in whole[self.chance(0.2) :]]
            values, direction = self.rng.standard_normal((2, *shape))
            variable = Value(rm.Variable(values), self.moved(values, direction))
            self.variables.append((variable, direction))
            self.values.append(variable)

    @staticmethod
    def moved(values, direction=0.0):
        return [values + step * direction for step in (0, STEP, -STEP)]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self):
        """A value, more often a recent one."""
        index = -int(self.rng.geometric(0.4)) % len(self.values)
        self.log[-1] += f" v{index}{self.values[index].node.shape}"
        return self.values[index]

    def run(self, length):
        others = self.plain_operand, self.stop, self.forget, self.write, self.read, self.backward
        statements = [*[self.op] * 10, *others]
        for statement in [*self.rng.choice(statements, length), self.backward, self.read_all]:
            self.log.append(statement.__name__)
            statement()

    def add(self, node, plain, *inputs):
        history = frozenset([len(self.log)]).union(*[value.history for value in inputs])
        self.values.append(Value(node, plain, history))
        self.log[-1] += f" -> v{len(self.values) - 1}"

    # ---- Statements ----

    def op(self, names=tuple(OPS)):
        """Run a random op, if it fits its inputs and keeps values modest and smooth."""
        name, k = self.rng.choice(names), int(self.rng.integers(6))
        self.log[-1] += f" {name} {k}"
        inputs = [self.pick() for _ in range(1 + (name in BINARY))]
        axes = itertools.zip_longest(*[x.node.shape[::-1] for x in inputs], fillvalue=1)
        lengths = [x.node.size for x in inputs] if name == "outer" else map(max, axes)
        if math.prod(lengths) > 100 * self.most:  # The reference could fill the memory.
            return None
        try:
            copies = ([np.array(x.plain[i]) for x in inputs] for i in range(3))
            with warnings.catch_warnings(action="error", category=DeprecationWarning):
                y, up, down = (np.array(OPS[name](*each, k)) for each in copies)
        except MISFITS:
            return None
        if y.size > self.most or y.ndim > 5 or np.any(abs(y) > 30):
            return None
        if np.any(abs(up + down - 2 * y) > 1e-9):
            return None
        if name == "renom_op":
            self.renom_ops.add(len(self.log))
        self.add(OPS[name](*[x.node for x in inputs], k), [y, up, down], *inputs)
        return name, k, [self.values.index(x) for x in inputs]

    def plain_operand(self):
        """An op on a buffer of the caller's, which is then refilled."""
        a = self.pick()
        buffer = np.array(self.rng.standard_normal(a.node.shape))
        function = self.rng.choice([np.multiply, np.inner, np.maximum, np.append])
        self.log[-1] += f" {function.__name__}"
        plain = [np.array(function(buffer, x)) for x in a.plain]
        if plain[0].size <= self.most:
            self.add(function(buffer, a.node), plain, a)
            buffer.fill(np.nan)

    def stop(self):
        a = self.pick()
        if self.chance(0.5):
            node = rm.constant(a.node)
        else:
            with rm.no_grad():
                node = a.node[...]
        self.add(node, self.moved(a.plain[0]))

    def forget(self):
        if len(self.values) > len(self.variables):
            index = self.rng.integers(len(self.variables), len(self.values))
            self.log[-1] += f" v{index}"
            del self.values[index]

    def write(self):
        """Change a Variable in place. What was computed from it keeps the old values."""
        index, way = self.rng.integers(len(self.variables)), self.rng.integers(3)
        self.log[-1] += f" v{index} way {way}"
        variable, direction = self.variables[index]
        node, values = variable.node, self.rng.standard_normal(direction.shape)
        if way == 0:
            node.copy_from(values)
        elif way == 1:
            node.setflags(write=True)
            node[...] = values
            node.setflags(write=self.chance(0.5))
        else:
            np.sum(node * (variable.plain[0] - values)).grad().update(rm.Sgd(1, 0))
        variable.plain = self.moved(values, direction)

    def read(self):
        a = self.pick()
        assert_close(a.node, a.plain[0], 1e-9)

    def read_all(self):
        for value in self.values:
            assert_close(value.node, value.plain[0], 1e-9)

    def backward(self):
        """The gradient is right, or there is a complaint, for which there must be a cause."""
        terms = [self.pick() for _ in range(self.rng.integers(1, 4))]
        history = frozenset().union(*[term.history for term in terms])
        nodes = [variable.node for variable, _ in self.variables]
        ways = [{}, {}, {"detach_graph": False}, {"wrt": nodes}]
        if not history & self.renom_ops:
            ways.append({"create_graph": True})
        how = ways[self.rng.integers(len(ways))]
        self.log[-1] += f" {list(how)}"
        loss = sum(np.sum(term.node * pattern(term.node)) for term in terms)
        _, up, down = (sum(np.sum(t.plain[i] * pattern(t.node)) for t in terms) for i in range(3))
        complaints = (ValueError, rm.GradientWarning) if history & self.freed else ()
        with contextlib.suppress(*complaints):  # The suite makes the warning an error.
            grads = loss.grad(**how)
            slope = sum(np.sum(rm.to_value(grads.get(x.node, 0)) * d) for x, d in self.variables)
            size = sum(np.abs(term.plain[0]).sum() for term in terms)
            assert_close(slope, (up - down) / (2 * STEP), 1e-6 + 1e-9 * size)
        if not how:
            self.freed |= history

    def function(self, length, without):
        """Random ops, as a function that takes new Nodes for the Variables and gives a loss."""
        steps = []
        while len(steps) < length:
            self.log.append("op")
            steps += filter(None, [self.op([name for name in OPS if name not in without])])

        def loss(*inputs):
            nodes = list(inputs)
            for name, k, places in steps:
                nodes.append(OPS[name](*[nodes[place] for place in places], k))
            return sum(np.sum(np.sin(node) * pattern(node)) for node in nodes)

        return loss

    def captured(self, length):
        """Compare a captured loss and its gradients with plain ones, on new values each time."""
        loss = self.function(length, without=("renom_op", "eigh"))
        both = rm.value_and_grad(loss, tuple(range(len(self.variables))))
        step = rm.capture(both)
        for _ in range(6):
            values = [self.rng.standard_normal(d.shape) for _, d in self.variables]
            (found, slopes), (expected, plain) = step(*values), both(*values)
            for pair in zip((found, *slopes), (expected, *plain), strict=True):
                assert_close(*pair, 1e-9)
        assert step._captured.misses == 0

    def second_order(self, length):
        """Compare the derivative of a slope with the difference of two slopes."""
        start, loss = list(self.values), self.function(length, without=("renom_op",))

        def along(grads, inputs):
            pairs = zip(inputs, self.variables, strict=True)
            return sum(np.sum(grads.get(x, 0) * direction) for x, (_, direction) in pairs)

        def slope(side, **how):
            inputs = [rm.Variable(value.plain[side]) for value in start]
            return along(loss(*inputs).grad(**how), inputs), inputs

        first, inputs = slope(0, create_graph=True)
        expected = (float(slope(1)[0]) - float(slope(2)[0])) / (2 * STEP)
        assert_close(along(first.grad(), inputs), expected, 1e-5)
