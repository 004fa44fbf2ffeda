"""A dense layer that one graph uses many times."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.ops.linalg import reuse

from ...helpers import assert_close
from .test_products import whole


@pytest.fixture
def joins(monkeypatch):
    """How many uses each product has taken."""
    counts, join = [], reuse._join_products
    monkeypatch.setattr(reuse, "_join_products", lambda v, *a: counts.append(len(v)) or join(v, *a))
    return counts


@pytest.mark.parametrize(("uses", "room", "products"), [(5, 9000, 0), (130, 9000, 1), (400, 80, 2)])
def test_the_uses_share_their_products(device, joins, monkeypatch, uses, room, products):
    monkeypatch.setattr(reuse, "_ROOM", (room, room))
    x, dy = whole(3, uses, 4), whole(3, uses, 2)
    node, w, b = map(rm.Variable, (x, whole(4, 2), whole(2)))
    views = node, rm.Node(x.T.copy()).T
    total = sum(rm.sum(rm.linear(views[t % 2][:, t], w, b) * dy[:, t]) for t in range(uses))
    grads = total.grad()
    assert_close(grads.get(w), np.tensordot(x, dy, [(0, 1)] * 2), 0)
    assert_close(grads.get(b), dy.sum((0, 1)), 0)
    assert len(joins) == products


def test_products_with_vectors_on_either_side_share_one(device, joins):
    w, xs, ys = rm.Variable(whole(4, 3)), whole(8, 4), whole(8, 3)
    pairs = list(zip(xs, map(rm.constant, ys), strict=True))
    total = sum((x @ w) @ y + 2 * x @ (w @ y) for x, y in pairs)
    assert_close(total.grad().get(w), 3 * xs.T @ ys, 0)
    assert joins == [16]


def test_uses_of_other_sizes_types_and_ops_add_up(device, joins):
    w, b, xs = rm.Variable(whole(4, 2)), rm.Variable(whole(1, 2)), [whole(n, 4) for n in range(8)]
    total = rm.sum(w) + rm.sum(rm.linear(np.ones((1, 1, 4)), w, b))
    for x in xs:
        with rm.autocast("float16" if len(x) % 2 else None):
            total = total + rm.sum(rm.linear(rm.constant(x)[::-1], w, b))
    grads = total.grad()
    assert_close(grads.get(w), np.concatenate(xs).sum(0)[:, None] + [2, 2], 0)
    assert grads.get(b).tolist() == [[29, 29]] and joins == [7]


@pytest.mark.parametrize("low", [None, "bfloat16"])
def test_a_captured_or_recomputed_loop_gives_the_same(device, low):
    layer, x = rm.Dense(4, (4,)), np.random.randn(3, 4).astype(np.float32)

    def loop(h):
        for _ in range(8):
            h = np.tanh(layer(h))
        return h

    def gradient(x, run=loop, **options):
        with layer.train(), rm.autocast(low):
            return rm.sum(run(x)).grad(**options).get(layer.params.w)

    expected, captured = gradient(x, create_graph=True), rm.capture(gradient)
    for found in *(captured(x) for _ in range(3)), gradient(x, lambda x: rm.recompute(loop, x)):
        assert_close(found, expected, 0.03 if low else 1e-5)


def test_a_real_weight_that_meets_real_and_complex_rows(device, float64):
    values, x = 0.5 * np.random.randn(3, 3), np.random.randn(2, 3)

    def loss(w):
        h = x
        for _ in range(8):
            h = (h @ w) * (0.6 + 0.8j)
        return np.sum(h.real)

    w = rm.Variable(values)
    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    expected = [(loss(values + step) - loss(values - step)) / 2e-6 for step in steps]
    assert_close(loss(w).grad().get(w), np.reshape(expected, (3, 3)), 1e-6)
