"""The gradients of many slices or gathers of one array are added in one buffer."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import renomlike as rm
from renomlike.ops.array.gather import Scatter
from renomlike.ops.array.index import AddSlices, Unslice

from ...helpers import assert_close

N = 24
LOOPS = {
    "rows": list,
    "split": lambda x: np.split(x, N),
    "columns": lambda x: [x[:, t] for t in range(N)],
    "elements": lambda x: [x[t, -t] for t in range(N)] + [x[0, 0]],
    "windows": lambda x: [x[None, t : t + 3, ::-2] for t in range(N - 2)],
    "gathers": lambda x: [x[np.array([t, 0, 0])] for t in range(N)],
    "pairs": lambda x: [x[[t, 1], [2, t]] for t in range(N)],
    "along": lambda x: [np.take_along_axis(x, np.full((N, 1), t), 1) for t in range(N)],
    "mixed": lambda x: [x[t] if t % 3 else x.take([t], t % 2) for t in range(N)] + [x],
}


@pytest.fixture
def filled(monkeypatch):
    """The shapes of the zero-filled arrays that are made."""
    shapes = []
    for op in Unslice, AddSlices, Scatter:
        for name in "_oper_cpu", "_oper_gpu":

            def spy(*inputs, hook=getattr(op, name), **options):  # noqa: B008
                shapes.append(options["shape"])
                return hook(*inputs, **options)

            monkeypatch.setattr(op, name, staticmethod(spy))
    return shapes


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_of_picks_fills_few_arrays(device, filled, name, create_graph):
    values, cut = np.random.rand(N, N), LOOPS[name]
    picked = np.concatenate([np.ravel(ids) for ids in cut(np.arange(N * N).reshape(N, N))])
    counts = np.bincount(picked, minlength=N * N).reshape(N, N)
    x = rm.Variable(values)
    dx = sum(np.sum(part**2) for part in cut(x + 0)).grad(create_graph=create_graph).get(x)
    assert_close(dx, 2 * values * counts)
    assert 1 <= len(filled) <= 3
    if create_graph:
        assert_close(np.sum(dx).grad().get(x), 2 * counts)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "pick",
    [
        lambda x, t: x.T[t],
        lambda x, t: x.reshape(np.array(50), -1).T[[t, 0]],
        lambda x, t: x[[1, 5], t, None],
        lambda x, t: np.diagonal(x, t),
        lambda x, t: np.roll(x, 3, 0)[t],
    ],
)
def test_a_loop_that_rearranges_before_it_picks_fills_one_array(device, filled, pick, create_graph):
    values, places = np.random.rand(100, 100), np.arange(10_000).reshape(100, 100)
    picked = np.concatenate([pick(places, t).ravel() for t in range(N)])
    counts = np.bincount(picked, minlength=places.size).reshape(places.shape)
    x = rm.Variable(values)
    dx = sum(np.sum(pick(x, t) ** 2) for t in range(N)).grad(create_graph=create_graph).get(x)
    assert_close(dx, 2 * values * counts)
    assert len(filled) == 1
    if create_graph:
        assert_close(np.sum(dx).grad().get(x), 2 * counts)


def test_recomputed_picks_from_one_transpose_add_up(device):
    def block(x):
        columns = x.T
        return x + columns[0] * columns[1] + x.T[2]

    x = rm.Variable(np.random.rand(100, 100) / 20)
    gradients = []
    for run in block, lambda h: rm.recompute(block, h):
        h = x
        for _ in range(8):
            h = np.sin(run(h * 0.5))
        gradients.append(h.sum().grad().get(x))
    assert_close(*gradients)


def test_a_pick_after_very_many_transposes():
    x = y = rm.Variable(np.ones((100, 100)))
    for _ in range(2001):
        y = y.T
    assert_close(y[3].sum().grad().get(x), np.outer(np.ones(100), np.arange(100) == 3))


def test_a_transpose_that_is_held_keeps_its_whole_gradient(device):
    columns = rm.Variable(np.ones((100, 100))).T
    assert_close(columns[3].sum().grad().get(columns), np.outer(np.arange(100) == 3, np.ones(100)))


def test_pieces_do_not_pile_up(filled):
    x = rm.Variable(np.ones(1000))
    assert_close(sum(x[t:].sum() for t in range(20)).grad().get(x), np.arange(1, 1001).clip(0, 20))
    assert len(filled) == 4


def test_pieces_reach_targets_and_users_hooks(device):
    seen = []

    class Watched(rm.Variable):
        def _update_diff(self, context, dy, **kwargs):
            seen.append(dy.shape)
            super()._update_diff(context, dy, **kwargs)

    w = Watched([1.0, 2.0, 3.0])
    h = w * 1
    loss = h[0] * h[2] + w[1]
    assert_close(loss.grad(wrt=h).get(h), [3, 0, 1])
    assert_close(loss.grad().get(w), [3, 1, 1])
    assert seen == [(3,), (3,)]


@pytest.mark.parametrize(
    "index", [np.s_[:, None], np.s_[::-1, 0], np.s_[None, ..., ::-1], np.s_[:9, ::-3, None, -4:]]
)
def test_an_index_that_takes_everything_fills_nothing(device, filled, index):
    places = np.arange(12).reshape(3, 1, 4)
    x = rm.Variable(places)
    assert_close(x[index].grad(places[index]).get(x), places)
    assert not filled


def test_the_gradient_of_a_flipped_weight_lies_forwards():
    w, scales = rm.Variable(np.ones((300, 300))), np.random.rand(300, 300)
    gradient = rm.sum(np.flip(w, 1) * scales).grad().get(w)
    assert_close(gradient, scales[:, ::-1])
    assert gradient.flags.c_contiguous


WINDOWS = [
    ((900,), 70, 0, np.s_[::32]),
    ((3, 400), 50, 1, np.s_[1:, -2::-7, None, 3:]),
    ((300, 4), 20, 0, np.s_[5]),
    ((300, 4), 20, 0, np.s_[...]),
    ((2, 40, 30), (4, 12), (1, 2), np.s_[:, ::3, ::5]),
    ((200,), (3, 40), (0, 0), np.s_[:0]),
]


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_embedding_in_a_loop_fills_one_table(device, filled, create_graph):
    values, ids = np.random.rand(500, 3), np.random.randint(500, size=(N, 2))
    table, steps = rm.Variable(values), [*ids[1:], rm.Node(ids[0]) + 0]
    loss = sum(np.sum(rm.lookup(step, table) ** 2) for step in steps)
    counts = np.bincount(ids.ravel(), minlength=500)[:, None]
    assert_close(loss.grad(create_graph=create_graph).get(table), 2 * values * counts)
    assert 1 <= filled.count(table.shape) <= 2


@pytest.mark.parametrize(
    ("shape", "picks", "axis"),
    [((1, 5), (4, 1), 1), ((5, 1), (2, 4), 0), ((1, 3, 5, 2, 1), (4, 3, 2, 1, 3), 2)],
)
def test_picks_from_an_array_that_broadcasts_fill_only_its_shape(
    device, filled, shape, picks, axis
):
    values, ids = np.random.rand(*shape), np.random.randint(5, size=picks)
    picked = np.take_along_axis(np.arange(values.size).reshape(shape), ids, axis)
    counts = np.bincount(picked.ravel(), minlength=values.size).reshape(shape)
    x = rm.Variable(values)
    assert_close(y := np.take_along_axis(x, ids, axis), values.take(picked))
    assert_close(np.sum(y**2).grad().get(x), 2 * values * counts)
    assert filled == [shape]


def test_mapped_picks_from_one_table_fill_one(device, filled):
    table, ids = rm.Variable(np.random.rand(5)), np.array([[4], [0], [4]])
    y = rm.vmap(lambda i: np.take_along_axis(table, i, 0))(ids)
    assert_close(np.sum(y).grad().get(table), [1, 0, 0, 0, 2])
    assert max(map(np.prod, filled)) == table.size


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(("shape", "widths", "axes", "index"), WINDOWS)
def test_a_slice_of_windows(device, filled, shape, widths, axes, index, held, create_graph):
    values = np.random.rand(*shape)
    picked = sliding_window_view(np.arange(values.size).reshape(shape), widths, axes)[index]
    counts = np.bincount(picked.ravel(), minlength=values.size).reshape(shape)
    x = rm.Variable(values)
    every = sliding_window_view(x, widths, axes)
    y, whole, every = every[index], every.shape, every if held else None
    assert_close(y, values.take(picked))
    grads = np.sum(y**2).grad(create_graph=create_graph)
    assert_close(grads.get(x), 2 * values * counts)
    assert (whole in filled) == (held and y.shape != whole)
    if held:
        assert_close(grads.get(every)[index], 2 * values.take(picked))
    if create_graph:
        assert_close(np.sum(grads.get(x)).grad().get(x), 2 * counts)


def test_windows_keep_their_values_and_can_be_mapped(device):
    values = np.random.rand(3, 500)
    x = rm.Variable(values)
    every = sliding_window_view(x, 40, 1)
    x.copy_from(0 * values)
    assert_close(every, sliding_window_view(values, 40, 1))
    gradient = rm.grad(lambda row: np.sum(sliding_window_view(row, 40)[::20] ** 2))
    counts = np.where(abs(np.arange(500) - 249.5) < 230, 2, 1)
    assert_close(rm.vmap(gradient)(values), 2 * values * counts)
