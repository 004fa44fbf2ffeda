"""Nested items and batches, and padding."""

import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm
from renomlike.base import trees

Named = collections.namedtuple("Named", "ids size")
IDS, FLOATS = np.arange(15).reshape(5, 3) + 2**40, np.ones((5, 2), np.float16)
FLAGS = np.arange(5) % 2 == 0


@dataclasses.dataclass
class Record:
    ids: np.ndarray
    flag: bool


def assert_same(found, expected):
    def describe(leaf):
        return leaf.dtype, leaf.shape, leaf.tobytes()

    assert trees.structure(found, describe) == trees.structure(expected, describe)


@pytest.mark.parametrize(
    "whole",
    [
        ((IDS, FLOATS), FLAGS),
        ((IDS[:, 0], FLOATS[:, 0]), FLAGS),
        ({"ids": IDS, "more": {"floats": FLOATS}}, (FLAGS, IDS)),
        {"ids": IDS, "name": np.array(list("abcde"))},
        (IDS, FLOATS, FLAGS),
        (Named(IDS, FLAGS), Record(IDS, FLAGS)),
    ],
)
def test_items_give_a_batch_of_their_form_and_types(whole):
    items = [trees.map_leaves(lambda array, row=row: array[row], whole) for row in range(5)]
    for collate in None, rm.PadCollate():
        data = rm.NdarrayDistributor(items, collate=collate)
        assert_same(next(data.batch(5, False)), whole)
        assert_same(data[1:][2], items[3])


@pytest.mark.parametrize("x", [(IDS, FLOATS), {"ids": IDS, "pair": Named(IDS, FLAGS)}])
@pytest.mark.parametrize("y", [FLAGS, (FLAGS, IDS)])
def test_several_arrays_are_cut_alike(x, y):
    data = rm.NdarrayDistributor(x, y)
    assert_same(data.data(), (x, y))
    assert_same(next(data[1:].batch(3, False)), trees.map_leaves(lambda a: a[1:4], (x, y)))


def test_tuples_of_rows_and_of_numbers_stay_arrays():
    rows = np.random.randn(6, 9)
    assert_same(rm.NdarrayDistributor(tuple(rows), tuple(rows)).data(), (rows, rows))
    assert_same(rm.NdarrayDistributor(tuple(rows[:2]), (0, 1)).x, rows[:2])
    assert rm.NdarrayDistributor([(1, 2.5), (3, 4)], [0, 1]).x.tolist() == [[1, 2.5], [3, 4]]


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=6), min_size=1, max_size=5).filter(any),
    st.integers(1, 4),
    st.sampled_from(["left", "right"]),
)
def test_padding_keeps_every_value_and_marks_it(rows, multiple, side):
    items = [{"ids": row, "mask": np.ones(len(row), bool), "length": len(row)} for row in rows]
    batch = rm.PadCollate(-7, multiple, side)(items)
    ids, mask, longest = batch["ids"], batch["mask"], max(map(len, rows))
    assert ids.dtype == np.int64 and ids.shape[1] == -(-longest // multiple) * multiple
    assert [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)] == rows
    assert (ids[~mask] == -7).all() and batch["length"].tolist() == list(map(len, rows))
    assert (np.diff(mask.astype(int)) * (1 if side == "left" else -1) >= 0).all()


def test_padding_every_axis_with_a_fill_for_each_part():
    images, boxes = [np.ones((1, 2), np.uint8), np.ones((2, 1), np.uint8)], [[], [[1, 2]]]
    data = rm.NdarrayDistributor(images, boxes, collate=rm.PadCollate((255, -1)))
    x, y = next(data.batch(2, False))
    assert x.dtype == np.uint8 and x.tolist() == [[[1, 1], [255, 255]], [[1, 255], [1, 255]]]
    assert y.tolist() == [[[-1, -1]], [[1, 2]]]


def test_drop_last():
    data = rm.NdarrayDistributor(IDS, FLAGS)
    assert [len(x) for x, _ in data.batch(2, drop_last=True)] == [2, 2]
    assert [len(x) for x, _ in data.batch(2, steps=3, drop_last=True)] == [2, 2, 2]


def test_a_column_that_holds_no_numbers_is_named_unless_a_transform_may_read_it():
    pandas = pytest.importorskip("pandas")
    columns = {"size": [1.0, 2.0], "city": ["a", "b"], "kind": pandas.Categorical(["u", "v"])}
    frame = pandas.DataFrame(columns | {"sold": [True, False]})
    data, trainer = rm.NdarrayDistributor(frame, [0, 1]), rm.Trainer(rm.Dense(2), 1, rm.smce, 2)
    for call in lambda: data.batch(2), lambda: trainer.train(data), lambda: trainer.test(frame):
        with pytest.raises(TypeError, match=r"columns \['city', 'kind'\]"):
            call()
    data = data.with_transform(lambda x, y, rng: (x[:, :1].astype(float), y))
    assert next(data.batch(2, False))[0].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: rm.NdarrayDistributor([{"a": 1}, {"b": 1}]).data(), r"\['a'\].*\['b'\]"),
        (lambda: rm.NdarrayDistributor([{"a": [1]}, {"a": []}]).data(), r"\['a'\].*PadCollate"),
        (lambda: rm.NdarrayDistributor({"a": IDS, "b": IDS[1:]}), r"\[4, 5\] rows"),
        (lambda: rm.NdarrayDistributor({"a": 3}), r"x\['a'\] is a int"),
        (lambda: rm.NdarrayDistributor([1], collate=rm.PadCollate), "collate must be"),
        (lambda: rm.PadCollate({"lables": -100})([{"labels": [1]}]), "'lables'"),
        (lambda: rm.PadCollate(-100)([np.ones(2, np.uint8)]), "cannot hold"),
        (lambda: rm.PadCollate()([np.ones(2), np.ones((2, 2))]), "number of axes"),
        (lambda: rm.PadCollate(side="top"), "side"),
    ],
)
def test_bad_input(call, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("collate", [None, rm.PadCollate()])
def test_a_mask_is_not_dropped_in_silence(collate):
    rows = list(np.ma.masked_equal([[1, 2], [3, 4], [5, -999]], -999))  # As netCDF reads them.
    data = rm.NdarrayDistributor(rows, np.arange(3), collate=collate)
    assert data[:2].x.tolist() == [[1, 2], [3, 4]]
    with pytest.warns(UserWarning, match=r"item\[0\] is a masked array.*filled"):
        next(data.batch(3))


def test_a_collate_function_may_write_to_its_items(tmp_path):
    def collate(items):
        for x, y in items:
            x["image"] *= 2
            x["record"]["weight"] *= 2
            y["ids"].append(y.pop("label"))
        return items

    images = np.memmap(tmp_path / "images", float, "w+", shape=(2, 3))
    images[:], records = 1, np.ones(2, [("weight", float)])
    rows = [{"ids": [1], "label": 2} for _ in range(2)]
    data = rm.NdarrayDistributor({"image": images, "record": records}, rows, collate=collate)
    for _ in range(2):
        x, y = next(data.batch(2))[0]
        assert (x["image"].tolist(), x["record"]["weight"], y) == ([2, 2, 2], 2, {"ids": [1, 2]})


@pytest.mark.parametrize("collate", [None, rm.PadCollate()])
def test_a_data_set_may_read_each_row_into_one_buffer(collate):
    class Rows:
        buffer = np.zeros(2)

        def __len__(self):
            return 3

        def __getitem__(self, row):
            self.buffer[:] = row
            return self.buffer, row

    ((x, _),) = rm.NdarrayDistributor(Rows(), collate=collate).batch(3, shuffle=False)
    assert np.array_equal(x, [[0, 0], [1, 1], [2, 2]])
