"""Distributors, transforms and prefetching."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm

from ..helpers import assert_close


def numbered(count, **options):
    return rm.NdarrayDistributor(np.arange(count)[:, None] * 10.0, np.arange(count), **options)


def labels(batches):
    return [np.asarray(y).tolist() for _, y in batches]


def noisy(x, y, rng):
    return x + rng.random(x.shape), y


class Pairs:
    def __len__(self):
        return 7

    def __getitem__(self, row):
        return [row * 10.0], row


def test_batches_follow_one_permutation():
    np.random.seed(3)
    order, following = np.random.permutation(7).tolist(), np.random.rand()
    np.random.seed(3)
    assert labels(numbered(7).batch(3)) == [order[:3], order[3:6], order[6:]]
    assert np.random.rand() == following


def test_steps_cycle():
    assert labels(numbered(3).batch(2, False, steps=3)) == [[0, 1], [2], [0, 1]]
    assert labels(numbered(3).batch(2, steps=0)) == labels(numbered(0).batch(2)) == []


def test_indexing():
    data = numbered(7)
    assert data[-1] == ([60], 6) and data[2:][1] == ([30], 3)
    assert data[1:6][::2].y.tolist() == [1, 3, 5]
    assert [y for _, y in data] == list(range(7))
    assert data.data()[0] is data.x


@given(st.integers(0, 30), st.floats(0, 1), st.booleans())
def test_split_loses_no_row(count, ratio, shuffle):
    """F13."""
    first, second = numbered(count).split(ratio, shuffle)
    assert len(first) == int(count * ratio)
    assert sorted([*first.y, *second.y]) == list(range(count))
    assert_close(second.x[:, 0], second.y * 10)


@pytest.mark.parametrize("overlap", [False, True])
def test_kfold(overlap):
    folds = list(numbered(10).kfold(4, overlap))
    assert [len(test) for _, test in folds] == [3, 3, 3, 1]
    assert all(sorted([*train.y, *test.y]) == list(range(10)) for train, test in folds)
    assert (len({y for _, test in folds for y in test.y}) < 10) == overlap


@pytest.mark.parametrize("kind", ["memmap", "pandas", "list", "pairs", "node", "hdf5", "sparse"])
def test_sources(kind, tmp_path, request):
    x, y = numbered(7).data()
    if kind == "memmap":
        np.save(tmp_path / "x.npy", x)
        x = np.load(tmp_path / "x.npy", mmap_mode="r")
    elif kind == "pandas":
        pandas = pytest.importorskip("pandas")
        x, y = pandas.DataFrame(x, index=y[::-1]), pandas.Series(y, index=y + 5, dtype="Int64")
    elif kind == "sparse":
        x = pytest.importorskip("scipy.sparse").coo_matrix(x)
    elif kind == "hdf5":
        file = pytest.importorskip("h5py").File(tmp_path / "x.h5", "w")
        request.addfinalizer(file.close)
        x = file.create_dataset("x", data=x)
    else:
        x, y = {"list": (list(x), list(y)), "pairs": (Pairs(), None), "node": (rm.Node(x), y)}[kind]
    data = rm.NdarrayDistributor(x, y)
    assert data[3] == ([30], 3)
    assert data[4:].y.tolist() == [4, 5, 6]
    batches = list(data.batch(4))
    assert sorted(sum(labels(batches), [])) == list(range(7))
    for x, y in batches:
        assert type(x) is np.ndarray
        assert_close(x[:, 0], y * 10)


def test_splitting_reads_nothing():
    class Unreadable(Pairs):
        def __getitem__(self, row):
            raise AssertionError

    assert [len(part) for part in rm.NdarrayDistributor(Unreadable()).split(0.5)] == [3, 4]


def test_transforms_repeat_from_the_seed_and_leave_the_data_alone():
    def in_place(x, y, rng):
        assert threading.current_thread() is not threading.main_thread()
        x *= 2
        return x, y

    def epoch():
        return np.concatenate([x for x, _ in data.batch(2, False)])

    data = numbered(6, transform=[in_place, noisy])
    np.random.seed(1)
    first, second = epoch(), epoch()
    np.random.seed(1)
    np.testing.assert_array_equal(epoch(), first)
    assert len(set(np.round(np.r_[first, second].ravel() % 1, 9))) == 12
    assert_close(np.floor(first), 2 * data.x)
    assert_close(next(data.with_transform(None).batch(6, False))[0], numbered(6).x)


def test_errors_surface_in_order_and_no_thread_is_left():
    def failing(x, y, rng):
        return x, y + 1 // int(y[0] - 2) * 0

    before, seen = threading.active_count(), []
    with pytest.raises(ZeroDivisionError):
        for _, y in rm.prefetch(numbered(9, transform=failing).batch(1, False)):
            seen.append(int(y[0]))
    assert seen == [0, 1]
    for _ in numbered(9, transform=noisy).batch(1):
        assert threading.active_count() == before + 1
        break
    assert threading.active_count() == before


def test_flip():
    x = np.random.rand(60, 2, 3, 4)
    result, y = rm.RandomFlip(vertical=True)(x, "y", np.random.default_rng(0))
    mirrors = [(), (1,), (2,), (1, 2)]
    found = [
        [np.array_equal(b, np.flip(a, axes)) for axes in mirrors].index(True)
        for a, b in zip(x, result, strict=True)
    ]
    assert set(found) == {0, 1, 2, 3} and y == "y"


@pytest.mark.parametrize(
    ("transform", "size", "padding"),
    [(rm.RandomCrop((2, 3), (0, 1), -1), (2, 3), (0, 1)), (rm.RandomShift(1, -1), (3, 4), (1, 1))],
)
def test_crop_and_shift_reach_every_window(transform, size, padding):
    image = np.arange(24).reshape(2, 3, 4)
    result, _ = transform(np.stack([image] * 200), None, np.random.default_rng(0))
    padded = np.pad(image, [(0, 0), *[(p, p) for p in padding]], constant_values=-1)
    corners = np.ndindex(padded.shape[1] - size[0] + 1, padded.shape[2] - size[1] + 1)
    windows = {padded[:, i : i + size[0], j : j + size[1]].tobytes() for i, j in corners}
    assert {each.tobytes() for each in result} == windows


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: rm.NdarrayDistributor([1, 2], [1]), ValueError, "2 rows but y has 1"),
        (lambda: rm.NdarrayDistributor(iter([1]), [1]), TypeError, "no rows to index"),
        (lambda: rm.NdarrayDistributor(np.ones((3, 2))), TypeError, "no y"),
        (lambda: rm.NdarrayDistributor([1, 2]).y, TypeError, "not a pair"),
        (lambda: rm.NdarrayDistributor([[1], [1, 2]], [0, 1]).x, ValueError, r"row 1 is \(2,\)"),
        (lambda: rm.TimeSeriesDistributor(np.ones((3, 2)), [0] * 3), ValueError, r"\(3, 2\)"),
        (lambda: rm.GPUDistributor([1], [1]), ValueError, "not active"),
        (lambda: numbered(3).batch(0), ValueError, "batch_size"),
        (lambda: numbered(3).batch(1, steps=-1), ValueError, "steps"),
        (lambda: numbered(0).batch(1, steps=1), ValueError, "no rows"),
        (lambda: numbered(3).split(1.5), ValueError, "ratio"),
        (lambda: numbered(3).kfold(4), ValueError, "empty"),
        (lambda: numbered(3, transform=5), TypeError, "transform"),
        (lambda: next(numbered(2, transform=lambda x, y, _: x).batch(2)), TypeError, "tuple"),
        (lambda: next(numbered(2, transform=rm.RandomFlip()).batch(2)), ValueError, "N, C, H, W"),
        (lambda: rm.RandomCrop(5)(np.ones((1, 1, 4, 4)), 0, None), ValueError, "cannot cut"),
        (lambda: rm.RandomShift(-1), ValueError, "pixels"),
    ],
)
def test_bad_input(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


def test_prefetch_passes_through_on_the_cpu():
    batches = [(np.ones(2), np.arange(2))]
    assert next(rm.prefetch(batches)) is batches[0]


@pytest.mark.gpu
def test_prefetch_uploads_each_batch(gpu):
    def batches():
        buffer = np.zeros((4, 6))  # Reused, as loaders do.
        for i in range(9):
            buffer[:] = i
            yield {"x": buffer[:, ::2], "more": (np.arange(i, dtype=np.int16), "text")}
        raise OSError

    totals = []
    with pytest.raises(OSError):
        for i, batch in enumerate(rm.prefetch(batches())):
            x, (ids, text) = batch["x"], batch["more"]
            assert x._host is None and x._constant and x.dtype == np.float32
            assert isinstance(ids, rm.GPUValue) and ids.dtype == np.int16 and text == "text"
            assert ids.new_array().tolist() == list(range(i))
            totals.append(rm.sum(x))
    assert [float(total) for total in totals] == [12 * i for i in range(9)]


@pytest.mark.gpu
def test_gpu_distributor(gpu):
    _, data = rm.GPUDistributor(*numbered(6).data()).split(0.5, shuffle=False)
    batches = list(data.batch(2, False))
    assert all(isinstance(a, rm.Node) and a._host is None for pair in batches for a in pair)
    assert [y.tolist() for _, y in batches] == [[3, 4], [5]]


def test_text_and_dates_in_a_table_do_not_become_numbers():
    pandas = pytest.importorskip("pandas")
    names = pandas.Series(["007", "010"])
    assert rm.NdarrayDistributor(names, np.arange(2)).x.tolist() == ["007", "010"]
    table = pandas.DataFrame({"size": [1.0, 2.0], "day": pandas.Timestamp("2020-01-01")})
    with pytest.raises(TypeError, match="needs numbers"):
        rm.Dense(1)(rm.NdarrayDistributor(table, np.arange(2)).x)


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array"])
def test_sparse_inputs_train_and_predict_as_dense_ones_do(form):
    x, y = np.eye(9)[:, :5], np.arange(9) % 2
    sparse = getattr(pytest.importorskip("scipy.sparse"), form)(x)

    def predictions(x):
        rm.set_renom_seed(0)
        trainer = rm.Trainer(rm.Dense(2), 2, rm.smce, 4, rm.Sgd(), progress=False)
        trainer.train(*rm.NdarrayDistributor(x, y).split(0.7))
        return trainer.test(x)

    assert np.array_equal(predictions(sparse), predictions(x))
    assert_close(rm.NdarrayDistributor((sparse, x), y)[2:].x[0], x[2:])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("transform", [rm.RandomFlip(), rm.RandomShift(1), rm.RandomCrop(1)])
def test_images_with_their_channels_last_give_a_warning(transform):
    rng = np.random.default_rng(0)
    for shape in (12, 16, 3), (28, 28, 1):
        with pytest.warns(UserWarning, match="transpose"):
            transform(np.ones((2, *shape)), None, rng)
    for shape in (3, 12, 3), (8, 100, 1), (16, 16, 16):
        transform(np.ones((2, *shape)), None, rng)
