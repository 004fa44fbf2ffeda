"""Values do not change under a graph, and host memory is right or NaN."""

import collections
import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close


def test_a_plain_array_is_copied(device):
    w, a = rm.Variable([2]), np.array([5], np.float32)
    y = rm.sum(w * a)
    a[0] = 9
    assert_close(y.grad().get(w), [5])


def test_large_gradients_share_no_memory():
    held = np.ones(100_000, np.float32)

    class Holding(rm.Op):
        forward = staticmethod(lambda xp, x: x + 1)
        gradients = staticmethod(lambda xp, dy, y, x: (lambda: held,))

    a, b = rm.Variable(held), rm.Variable(held)
    seed = a * 1
    for function in np.add, np.multiply, lambda a, b: (a + b) * 2, lambda a, b: Holding(a) * b:
        for wrt in None, [a, b], [a]:
            grads = function(a, b).grad(seed, wrt=wrt)
            for x in wrt or (a, b):
                dx = grads.get(x)
                assert dx.all() and grads.get(x) is dx
                dx[...] = 0
            assert held.all() and seed.as_ndarray().all()


def test_intermediates_cannot_be_written(device):
    h = rm.Variable([3, 4]) * 1
    for write in (
        lambda: h.__setitem__(0, 0),
        lambda: h.setflags(write=True),
        lambda: h.copy_from(h),
    ):
        with pytest.raises(ValueError, match="inside a graph.*copy"):
            write()
    with pytest.raises(ValueError, match="read-only"):
        rm.to_value(h)[0] = 0


def test_augmented_assignment_rebinds(device):
    x = y = rm.Variable([1.0])
    y += 2
    y *= y
    assert_close(x, [1])
    assert_close(y.grad().get(x), [6])


@pytest.mark.parametrize("make", [rm.Node, rm.Variable, lambda v: rm.Node(v) * 1])
def test_an_unlocked_leaf_can_be_written(device, make):
    leaf, w = make([1.0, 2.0]), rm.Variable([1.0, 1.0])
    before, view = rm.sum(leaf * w), leaf.reshape(2, 1)
    if leaf.attrs.get_names() == []:
        with pytest.raises(ValueError, match="setflags"):
            leaf[0] = 5
    leaf.setflags(write=True)
    leaf[0] = 5
    leaf[1] += 1
    assert_close(leaf * 1, [5, 3])
    assert_close(view, [[1], [2]])
    assert_close(before.grad().get(w), [1, 2])


def test_a_live_graph_keeps_the_old_weights(device):
    w, v = rm.Variable([2.0]), rm.Variable([3.0])
    y = rm.sum(w * v)
    y.grad(detach_graph=False).update(rm.Sgd(1, 0))
    assert_close(w, [-1])
    grads = y.grad()
    assert_close(grads.get(w), [3])
    assert_close(grads.get(v), [2])


def test_weights_are_not_copied_when_no_graph_is_alive(device, monkeypatch):
    model, opt, x = rm.Dense(3), rm.Sgd(), rm.constant(np.ones((2, 4)))
    with model.train():
        loss = rm.sum(rm.tanh(model(x)))
    grads = loss.grad()
    monkeypatch.setattr("renomlike.cuda.arrays.copy", lambda value: pytest.fail("copied"))
    before = model.params.w.as_ndarray()
    grads.update(opt)
    assert not np.array_equal(model.params.w.as_ndarray(), before)


@pytest.mark.parametrize(
    "join",
    [
        lambda x: np.c_[x, np.ones(2)],
        lambda x: np.r_[np.ones(2), x],
        lambda x: np.where([True, False], np.array(x, subok=True), 0),
    ],
)
def test_a_join_that_drops_history_is_refused_by_the_next_op(join):
    x = rm.Variable([1.0, 2.0])
    with pytest.raises(TypeError, match="column_stack"):
        join(x * 2) * x[0]
    assert_close(join(rm.constant(x)) * x[0], join(x.as_ndarray()))


def test_an_unpickled_variable_is_joined_with_its_history(device):
    x = pickle.loads(pickle.dumps(rm.Variable([[1.0, 2.0]])))
    joined = np.sum(np.r_[x, 2 * x]) + np.sum(np.c_[x[0], x.T])
    assert_close(joined.grad().get(x), [[5.0, 5.0]])


def test_strays_are_refused():
    x = rm.Variable([1.0, 2.0])
    stray = np.array(x * 2, subok=True) + 1
    with pytest.raises(TypeError, match="drops history"):
        x * stray
    assert_close(x * np.array(rm.Node([3.0, 4.0]), subok=True), [3, 8])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_values_and_settings(device, duplicate):
    w = rm.Variable([1.0, 2.0], weight_decay=0.5)
    rm.sum(w).grad().update()
    twin, result = duplicate(w), duplicate(w * 2)
    assert type(twin) is rm.Variable and twin.weight_decay == 0.5
    assert_close(twin, [-0.5, 0])
    assert_close(result, [-1, 0])
    assert result.grad().variables == {}


@pytest.mark.gpu
def test_an_intermediate_is_nan_on_the_host(gpu):
    y = rm.Variable([1.0, 2.0]) * 2
    assert np.isnan(np.asarray(y)).all() and y.strides == (0,)
    assert y.tolist() == [2, 4] and f"{y[0]:.1f}" == "2.0" and "4." in repr(y)
    assert [float(item) for item in y] == [2, 4] and np.allclose(y, [2, 4])
    assert np.isnan(np.asarray(y.to_cpu())).all()


@pytest.mark.gpu
def test_a_variable_is_nan_on_the_host_until_refreshed(gpu):
    w = rm.Variable([1.0, 2.0])
    grads = rm.sum(w * w).grad()
    assert_close(np.asarray(w), [1, 2])
    grads.update()
    assert np.isnan(np.asarray(w)).all()
    assert_close(np.asarray(w.to_cpu()), [-1, -2])


@pytest.mark.gpu
def test_an_outermost_model_call_is_real_on_the_host(gpu):
    model, x = rm.Sequential([rm.Dense(3), rm.relu]), np.ones((2, 4))
    y = model(x)
    assert_close(np.asarray(y), np.maximum(x @ model.l0.params.w.as_ndarray(), 0))


@pytest.mark.gpu
def test_backward_runs_where_forward_ran(gpu):
    w = rm.Variable([1.0, 2.0])
    on_gpu = w * w
    with rm.cuda.use_cuda(False):
        grads = rm.sum(on_gpu * w).grad()
        assert_close(grads.get(w), [3, 12])
        grads.update()
    assert_close(w * 1, [-2, -10])


def test_a_masked_arrays_data_is_refused():
    x = rm.Variable([1.0, 2.0])
    with pytest.raises(TypeError, match="drops history"):
        x * np.ma.array(x, mask=[0, 1]).filled(0)


@pytest.mark.parametrize("unlock_first", [True, False])
def test_a_write_through_a_view_does_not_reach_a_graph(unlock_first):
    x = rm.Variable(np.ones(300))
    x.setflags(write=unlock_first)
    y = rm.sum(x * x)
    x.setflags(write=True)
    np.asarray(x)[:] = 0
    assert_close(y.grad().get(x), np.full(300, 2))


def test_a_slices_bounds_may_change_afterwards(device):
    x, start = rm.Variable([1.0, 2.0, 3.0]), np.array(1)
    y = rm.sum(x[start:]) + rm.sum(rm.index_set(x, np.s_[start:], 0)) * 10
    start += 1
    assert_close(y.grad().get(x), [10, 1, 1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_the_users_attributes(device, duplicate):
    model = rm.Dense(2, input_size=(3,))
    with model.train():
        rm.sum(model(np.ones((1, 3)))).grad().update(rm.Sgd())
    model.params.w.mask, model.params.w.owner = [1, 0], model
    twin = duplicate(model)
    assert twin.params.w.mask == [1, 0] and twin.params.w.mask is not model.params.w.mask
    assert twin.params.w.owner is twin
    assert_close(twin(np.ones((1, 3))), model(np.ones((1, 3))))


def test_a_subclass_may_follow_numpys_recipe(device):
    class Tagged(rm.Variable):
        def __array_finalize__(self, source):
            self.tag = getattr(source, "tag", "none")

    x = Tagged([1.0, 2.0])
    assert x.tag == "none"
    assert_close(rm.sum(x * x).grad().get(x), [2, 4])


@pytest.mark.parametrize("kind", [list, tuple, collections.deque, collections.UserList])
def test_a_sequence_of_nodes_keeps_its_history(device, kind):
    x = rm.Variable([1.0, 2.0, 3.0])
    assert_close(rm.mean(kind([x[0], x[1]])).grad().get(x), [0.5, 0.5, 0])


def test_objects_cannot_carry_a_gradient():
    with pytest.raises(TypeError, match="cannot be differentiated"):
        rm.Variable([1.0]).astype(object)


def test_take_reads_booleans_as_numbers(device):
    assert_close(np.take(rm.Variable([5.0, 7.0]), [True, False, True]), [7, 5, 7])


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    "view", [np.transpose, np.ravel, lambda w: w[::2, None], lambda w: w[1:].T]
)
def test_a_large_view_of_a_variable_is_copied_only_if_the_variable_changes(view, recorded):
    values = np.random.rand(400, 400).astype(np.float32)
    w, x = rm.Variable(values), rm.Variable(np.ones_like(view(values)))
    with rm.core.modes.using(recording=recorded):
        kept, dropped = view(w), view(w)
    assert np.shares_memory(kept, w)
    part, loss = kept[:1], np.sum(x * kept) + np.sum(x * dropped)
    del dropped
    w.copy_from(np.zeros((400, 400)))
    for seen in np.asarray(kept), kept.as_ndarray(), loss.grad().get(x) / 2:
        np.testing.assert_array_equal(seen, view(values))
    np.testing.assert_array_equal(part, view(values)[:1])
    assert not kept.flags.writeable
    with pytest.raises(ValueError, match="view of a Variable.*copy"):
        kept.setflags(write=True)


def test_views_that_are_gone_leave_nothing_behind():
    w = rm.Variable(np.ones((400, 400)))
    with rm.no_grad():
        for _ in range(100):
            np.ones(400) @ w.T
    assert len(w._loans) == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_plain_matrix_in_a_loop_is_kept_once_for_each_of_its_values(dtype):
    matrix, x = np.eye(100, dtype=dtype), rm.Variable(np.ones(100))
    ys = [x]
    for step in range(6):
        matrix[-1, -1] = 1 + step // 3
        ys.append(matrix @ ys[-1])
    matrix[:] = 0
    assert len({id(y._record.saved[1]) for y in ys[1:]}) == 2
    assert_close(np.sum(ys[-1]).grad().get(x), [1] * 99 + [8])


def test_a_convolution_of_vectors_takes_memory_for_their_lengths_only():
    signal, kernel = rm.Variable(np.ones(4000)), rm.Variable(np.ones(1000))
    with rm.config.using(use_numba=False):
        np.convolve(signal, kernel).sum().grad()  # The first call sets things up.
        tracemalloc.start()
        grads = np.convolve(signal, kernel).sum().grad()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 50 * signal.nbytes
    assert_close(grads.get(kernel), np.full(1000, 4000))


def test_a_subclass_may_have_slots(device):
    class Tagged(rm.Variable):
        __slots__ = ("tag",)

    w = Tagged([2.0])
    w.tag = "mine"
    assert_close((w * w).grad().get(w), [4])
