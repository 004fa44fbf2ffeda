import operator

import numpy as np

import renomlike as rm
from renomlike.ops.linalg.matmul import RepeatedMatMul

from . import Case, between, normal

PAIRS = [[(), ()], [(2, 1), (3,)], [(0, 3), (1, 3)], [(2, 3, 8), (2, 3, 8)]]
MASK = np.array([True, False, True])


def node(*shape):
    return rm.Variable(np.ones(shape))


def same(name, function, shapes, **more):
    return Case(function, function, shapes, name, **more)


CASES = [
    same(
        "add",
        operator.add,
        PAIRS,
        errors=[(lambda: node(2) + node(3), ValueError, r"Add.*\(2,\) and \(3,\)")],
    ),
    same("sub", operator.sub, PAIRS),
    same("mul", operator.mul, PAIRS),
    same("truediv", operator.truediv, PAIRS, draw=[normal, between(0.5, 2)]),
    same("numbers", lambda x: (2 - x) * 3 + 1 / (x * x + 1) - (+x) / 4 + (-x), [(), (2, 3)]),
    Case(lambda a, b: rm.where(MASK, a, b), lambda a, b: np.where(MASK, a, b), PAIRS[:2], "where"),
    same(
        "reshape",
        lambda x: x.reshape(3, -1),
        [(2, 3), (3, 2, 2)],
        errors=[(lambda: node(2, 3).reshape(4), ValueError, r"reshape.*\(2, 3\) into \(4,\)")],
    ),
    same("reshape_fortran", lambda x: x.reshape((3, 2), order="F"), [(2, 3)]),
    Case(rm.flatten, lambda x: x.reshape(len(x), 12), [(2, 3, 4), (0, 3, 4)]),
    same("getitem", lambda x: x[1:, ::2], [(3, 4)]),
    same("T", lambda x: x.T, [(), (2, 3), (2, 3, 4)]),
    same("transpose", lambda x: x.transpose(2, 0, -2), [(2, 3, 4)]),
    same("swapaxes", lambda x: x.swapaxes(0, -1), [(2, 3, 4)]),
    same("broadcast_to", lambda x: np.broadcast_to(x, (2, 4, 3)), [(), (4, 1)]),
    same("astype", lambda x: x.astype(np.float64).astype(x.dtype), [(2, 3)]),
    same(
        "concatenate",
        lambda a, b: np.concatenate([a, b, a], -1),
        [[(2, 1), (2, 3)], [(2, 0), (2, 3)]],
        errors=[(lambda: rm.concat(node(2, 1), node(3, 1)), ValueError, r"\(2, 1\), \(3, 1\)")],
    ),
    Case(rm.concat, lambda *parts: np.concatenate(parts, 1), [[(2, 1, 2), (2, 3, 2)]]),
    same("stack", lambda a, b: np.stack([a, b], -1), [[(), ()], [(2, 3), (2, 3)]]),
    Case(rm.sum, np.sum, [(), (0, 3), (2, 3), (3, 20000)]),
    same("sum_axes", lambda x: np.sum(x, (-1, 0)), [(2, 3, 4), (0, 3, 4)]),
    same("sum_rows", lambda x: x.sum(0), [(3, 5), (700, 24)]),
    same("mean", lambda x: x.mean(1, keepdims=True), [(2, 3), (2, 300, 4)]),
    same(
        "matmul",
        operator.matmul,
        [
            [(2, 3), (3, 4)],
            [(3,), (3,)],
            [(2, 3), (3,)],
            [(2, 0), (0,)],
            [(5, 2, 3), (3,)],
            [(3,), (2, 3, 4)],
            [(2, 0), (0, 4)],
            [(5, 2, 3), (3, 4)],
            [(2, 3), (5, 3, 4)],
            [(2, 1, 2, 3), (5, 3, 4)],
        ],
        errors=[(lambda: node(2, 3) @ node(2, 3), ValueError, r"matmul.*\(2, 3\) by \(2, 3\)")],
    ),
    Case(
        lambda a, b: RepeatedMatMul(a, np.broadcast_to(b, (len(a), *b.shape))),
        np.matmul,
        [[(3, 2, 4), (4, 5)]],
        name="repeated_matmul",
    ),
    Case(rm.dot, np.dot, [[(2, 3), (3, 4)], [(), (3,)], [(2, 3), (4, 3, 2)]]),
    Case(
        rm.linear,
        lambda x, w, b: x @ w + b.ravel(),
        [[(2, 3), (3, 4), (1, 4)], [(2, 5, 8), (8, 16), (16,)], [(0, 3), (3, 4), (1, 4)]],
        errors=[(lambda: rm.linear(node(2, 3), node(4, 5)), ValueError, r"dense.*\(2, 3\)")],
    ),
    Case(rm.relu, lambda x: np.where(x > 0, x, 0), [(), (0, 3), (2, 3)]),
]
