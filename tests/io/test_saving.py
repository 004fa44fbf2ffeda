"""Model.save and Model.load: the layout, what is kept, and files that must be refused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renomlike as rm

from ..helpers import assert_close
from .networks import X, assert_refused, network, snapshot, trained


def test_the_layout_is_renoms(path):
    with h5py.File(path) as file:
        assert set(file) == {"values", "types"}
        assert list(file["values"]) == list(file["types"]) == "root root.l0 root.l1 root.l3".split()
        assert file["values/root.l0/w"].dtype == np.float32
        assert file["values/root.l1/__dict__._mov_std"].shape == (1, 5)
        assert file["values/root.l1/__dict__._mode"][()] == 2
        assert file["types/root.l0/w"][()] == b"renom.Variable"
        assert file["types/root.l0/w._auto_update"][()] is np.True_


def test_renoms_own_file_gives_its_recorded_output(device):
    if "RENOMLIKE_GOLDEN" not in os.environ:
        pytest.skip("RENOMLIKE_GOLDEN names no folder of recorded values")
    folder = Path(os.environ["RENOMLIKE_GOLDEN"])
    case = json.loads((folder / "convnet.json").read_text())
    layers = case["architecture"]["layers"]
    model = rm.Sequential([getattr(rm, layer["name"])(**layer["kwargs"]) for layer in layers])
    model.load(folder / case["weights"])
    model.set_models(inference=True)
    assert_close(model(np.array(case["input"])), case["output"], case["tol"])


@pytest.mark.parametrize("name", ["模型 é.h5", "no suffix"])
@pytest.mark.parametrize("kind", [Path, str, os.fsencode])
def test_round_trip(device, tmp_path, name, kind):
    model, lazy, built = trained(network()), network(), trained(network())
    variables = built.parameters()
    model.save(kind(tmp_path / name))
    for other in lazy, built:
        other.load(kind(tmp_path / name))
        assert snapshot(other) == snapshot(model)
        assert list(other.parameters()) == list(model.parameters())
    assert all(built.parameters()[key] is node for key, node in variables.items())
    assert snapshot(trained(lazy)) == snapshot(trained(built)) == snapshot(trained(model))
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda n: rm.Dense(n), (2, 7, 3)),
        (lambda n: rm.Dense(3, ignore_bias=n == 4), (2, 3)),
        (lambda n: rm.Conv2d(n), (2, 3, 5, 5)),
        (lambda n: rm.Conv2d(2, filter=n), (2, 3, 6, 6)),
        (lambda n: rm.GroupConv2d(n, groups=2), (2, 6, 5, 5)),
        (lambda n: rm.Deconv2d(n), (2, 3, 2, 2)),
        (lambda n: rm.ConvNd(n), (2, 3, 4, 4, 4)),
        (lambda n: rm.ConvNd(n), (2, 3, 4)),
        (lambda n: rm.WeightNormalize(n), (2, 3)),
        (lambda n: rm.Lstm(n), (2, 3)),
        (lambda n: rm.PeepholeLstm(n), (2, 3)),
        (lambda n: rm.Gru(n), (2, 3)),
        (lambda n: rm.ChainedLSTM(n), (2, 5, 3)),
        (lambda n: rm.MultiHeadAttention(n), (2, 3, 8)),
        (lambda n: rm.BatchNormalize(mode="feature", ignore_bias=n == 4), (2, 3, 2, 2)),
        (lambda n: rm.LayerNorm(ignore_bias=n == 4), (2, 3, 5)),
        (lambda n: rm.LayerNormalize() if n == 4 else rm.Dropout(), (2, 3, 2, 2)),
        (lambda n: rm.GroupNormalize() if n == 4 else rm.Dense(3), (2, 3, 2, 2)),
        (lambda n: rm.L2Norm() if n == 4 else rm.RMSNorm(), (2, 3, 2, 2)),
        (lambda n: rm.PRelu() if n == 4 else rm.Dense(3), (2, 3)),
    ],
)
def test_a_lazy_layer_takes_its_own_kind_of_weights_only(tmp_path, make, shape):
    """F9: ConvNd works after a load."""
    x, saved, lazy = np.random.randn(*shape), make(4), make(4)
    expected = saved(x)
    saved.save(tmp_path / "f")
    random_state = np.random.get_state()[1:3]
    lazy.load(tmp_path / "f")
    np.testing.assert_equal(np.random.get_state()[1:3], random_state)
    assert_close(lazy(x), expected, 0)
    assert_refused(tmp_path / "f", "build the model as it was", make(6))


def test_values_take_the_precision_but_16_bits_stay(tmp_path, path, float64):
    model, again = network(), network()
    model.load(path)
    assert model.l0.params.w.dtype == np.float64
    model.astype("float16").save(path)
    again.load(path)
    assert again.l0.params.w.dtype == np.float16 and snapshot(again) == snapshot(model)


def test_weight_decay_and_flags_are_kept(tmp_path):
    """F2."""
    saved = rm.Dense(2, (3,), weight_decay=0.5)
    saved.params.b._auto_update = False
    saved.save(tmp_path / "f")

    def loaded(model):
        model.load(tmp_path / "f")
        assert model.params.w._auto_update and not model.params.b._auto_update
        return model.params.w.weight_decay, model.params.b.weight_decay

    assert loaded(rm.Dense(2)) == loaded(rm.Dense(2, (3,))) == (0.5, None)
    assert loaded(rm.Dense(2, weight_decay=0.1)) == (0.1, None)
    with h5py.File(tmp_path / "f", "r+") as file:  # As ReNom writes it.
        del file["types/root/w._decay"], file["types/root/b._decay"]
    assert loaded(rm.Dense(2, weight_decay=0.1)) == (0.1, None)
    assert loaded(rm.Dense(2)) == (0, None)


class Holder(rm.Model):
    SERIALIZED = ("note", "history", "nothing", "table", "count")

    def __init__(self):
        self.first = self.again = rm.Dense(3)
        self.blocks = {"a/b": rm.Dense(3), "c": [rm.Dense(3)]}
        self.gain = rm.Variable(np.random.rand(3))
        self.shifts = [rm.Variable(np.random.rand())]
        self.note, self.history, self.nothing, self.table, self.count = "", [], 1, None, 0

    def forward(self, x):
        x = self.blocks["c"][0](self.blocks["a/b"](self.again(self.first(x))))
        return x * self.gain + self.shifts[0]


def test_containers_shared_things_and_plain_attributes(tmp_path):
    model, other = trained(Holder()), Holder()
    model.blocks["c"][0].params.w = model.first.params.w
    values = {"note": "é", "history": [1, 2], "nothing": None, "count": 3}
    vars(model).update(values, table=np.arange(3))
    model.save(tmp_path / "f")
    other.load(tmp_path / "f")
    assert_close(other(X), model(X), 0)
    assert other.blocks["c"][0].params.w is other.first.params.w
    assert {name: getattr(other, name) for name in values} == values
    assert other.table.dtype == model.table.dtype and type(other.count) is int


class Noted(rm.Model):
    SERIALIZED, note = ("note",), None


@pytest.mark.parametrize(
    "note",
    [
        *(b"cat", b"", b"\xff\0", [b"cat", b"horse"], ["猫", ""], ("a", "b"), [], [["a"]]),
        *(np.array([b"a", b"bc"]), np.array(["é"]), np.str_("a"), np.float32(2), rm.Node([1.0])),
    ],
    ids=repr,
)
def test_attributes_come_back_as_they_were_and_have_no_entry_in_types(tmp_path, note):
    model, other = Noted(), Noted()
    model.note = note
    model.save(tmp_path / "f")
    other.load(tmp_path / "f")
    assert isinstance(note, type(other.note)) and np.array_equal(other.note, note)
    with h5py.File(tmp_path / "f") as file:
        assert "__dict__.note" in file["values/root"] and "__dict__.note" not in file["types/root"]


@pytest.mark.parametrize("note", [b"cat", "猫", [b"cat", b"horse"], np.array([b"a"]), ["猫", "b"]])
def test_text_attributes_as_renom_writes_them(tmp_path, note):
    with h5py.File(tmp_path / "f", "w") as file:
        file.create_group("types/root")
        file["values/root/__dict__.note"] = note
    model = Noted()
    model.load(tmp_path / "f")
    assert np.array_equal(model.note, note)


def test_params_keep_their_order(tmp_path):
    model, other = rm.Model(), rm.Model()
    model.params = {"z": rm.Variable(1), "a": rm.Variable(2)}
    model.save(tmp_path / "f")
    other.load(tmp_path / "f")
    assert list(other.params) == ["z", "a"]


def test_every_walk_finds_the_same_children():
    model = Holder()
    model.mixed, model.last = (2, [model, rm.Dense(1)], {"k": model.first}), rm.Dense(1)
    names = [".".join(path[1:]) for path, _ in model._walk()]
    assert names == ["", "first", "last", "blocks.a/b", "blocks.c.0", "mixed.1.1"]
    assert list(model.iter_models()) == [each for _, each in model._walk()]


def test_a_shared_layer_that_renom_saved_twice(tmp_path):
    model, other = trained(Holder()), Holder()
    model.save(tmp_path / "f")
    with h5py.File(tmp_path / "f", "r+") as file:
        for top in "values", "types":
            file.copy(f"{top}/root.first", f"{top}/root.again")
        del file["values/root/__variable__.gain"]
    with pytest.warns(UserWarning, match="root.gain"):
        other.load(tmp_path / "f")
    assert_close(other.again.params.w, model.first.params.w, 0)
    with h5py.File(tmp_path / "f", "r+") as file:
        file["values/root.again/w"][0, 0] = 9
    with pytest.warns(UserWarning):
        assert_refused(tmp_path / "f", "values differ", Holder())


def test_what_cannot_be_saved_leaves_the_old_file(path):
    model, before = Holder(), path.read_bytes()
    model.note = {"a": 1}
    with pytest.raises(TypeError, match="root.note"):
        model.save(path)
    assert path.read_bytes() == before


def test_a_setter_that_refuses_undoes_the_rest(tmp_path):
    class Picky(rm.Dense):
        SERIALIZED = ("level",)
        level = property(lambda self: 1)

    rm.Sequential([rm.BatchNormalize((3,), epsilon=1), Picky(2, (3,))]).save(tmp_path / "f")
    assert_refused(tmp_path / "f", "level", rm.Sequential([rm.BatchNormalize(), Picky(2)]))


def test_mismatched_models(path):
    assert_refused(path, r"root.l0/. is \(., 5\) in it but \(., 6\)", trained(network(6)))
    assert_refused(path, "cannot have", network(6))
    assert_refused(path, "layer root.l3, which the model lacks", network()[:3])
    assert_refused(path, "lacks the model's layer root.l4", network() + [rm.Dense(1)])
    network().save(path)
    assert_refused(path, "lacks the model's parameter", trained(network()))


def test_foreign_and_missing_files(path, tmp_path):
    for content in b"", b"\x80\x04pickle" * 99:
        path.write_bytes(content)
        assert_refused(path, "not an HDF5 file")
    h5py.File(path, "w").close()
    assert_refused(path, "not a saved model")
    assert_refused(tmp_path, "not a regular file")
    with pytest.raises(FileNotFoundError):
        network().load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="nothing was saved"):
        network().save(tmp_path / "absent" / "f")
    with pytest.raises(IsADirectoryError):
        network().save(tmp_path)


def test_a_file_cut_anywhere(path):
    whole = path.read_bytes()

    @given(st.integers(0, len(whole) - 1))
    def check(length):
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated", network())

    check()


def test_a_newer_file(path):
    with h5py.File(path, "r+") as file:
        file.attrs["renomlike_format"] = 3
    assert_refused(path, "version 3.*upgrade")


def _virtual(group, outside):
    layout = h5py.VirtualLayout((5, 2), "f4")
    layout[:] = h5py.VirtualSource(outside, "values/root.l3/w", (5, 2))
    group.create_virtual_dataset("w", layout)


def _bomb(group, _):
    group.create_dataset("w", data=np.zeros((2000, 1000), "f4"), compression="gzip")


_SPOILERS = [
    ("link", lambda g, outside: g.update(w=h5py.ExternalLink(outside, "values/root.l3/w"))),
    ("link", lambda g, _: g.update(w=h5py.SoftLink("/values/root.l0/w"))),
    ("link", lambda g, _: g.update(w=g.parent)),
    ("link", lambda g, outside: g.create_dataset("w", (5, 2), "f4", external=[(outside, 0, 40)])),
    ("link", _virtual),
    ("absurd", lambda g, _: g.create_dataset("w", (2**40, 2**20), "f4", chunks=(1, 1))),
    ("absurd", lambda g, _: g.create_dataset("w", (2**40,), "f4")),
    ("absurd", _bomb),
    ("compressed", lambda g, _: g.create_dataset("w", data=np.ones((5, 2)), compression="gzip")),
    ("never written", lambda g, _: g.create_dataset("w", (5, 2), "f4")),
    ("real numbers", lambda g, _: g.update(w="text")),
    ("only numbers", lambda g, _: g.update(w=np.void(b"\x80\x04opaque"))),
    ("no value", lambda g, _: g.update(w=h5py.Empty("f4"))),
    ("too deeply", lambda g, _: g.create_group("w/" * 20 + "w")),
    ("SERIALIZED", lambda g, _: g.update({"w": np.ones((5, 2)), "__dict__.forward": 1})),
]


@pytest.mark.parametrize(("words", "spoil"), _SPOILERS)
def test_unsafe_contents(path, tmp_path, words, spoil):
    outside = tmp_path / "outside.h5"
    outside.write_bytes(path.read_bytes())
    with h5py.File(path, "r+") as file:
        del file["values/root.l3/w"]
        spoil(file["values/root.l3"], str(outside))
    assert_refused(path, words)


def test_a_string_of_absurd_length(path):
    with h5py.File(path) as file:
        offset = file["types/root.l0/w"].id.get_offset()
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff\xff\xff\x7f")
    assert_refused(path, "absurd")


def test_a_damaged_heap_of_strings(tmp_path):
    path = tmp_path / "dense.h5"
    rm.Dense(2, (3,)).save(path)
    damaged = bytearray(path.read_bytes())
    damaged[damaged.find(b"GCOL") + 25] ^= 8  # The first entry now ends among zeros.
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match="damaged in the text"):
        rm.Dense(2).load(path)


def test_a_serialized_list_of_variables_stays_one(tmp_path):
    class Listed(rm.Model):
        SERIALIZED = ("items",)

    saved, loaded, kept = Listed(), Listed(), rm.Variable([0.0, 0.0])
    saved.items, loaded.items = [rm.Variable([1.0, 2.0])], [kept]
    saved.save(tmp_path / "x.h5")
    loaded.load(tmp_path / "x.h5")
    assert loaded.items[0] is kept and kept.tolist() == [1, 2]


def test_missing_running_statistics_warn(tmp_path):
    rm.BatchNormalize((3,)).save(tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5", "r+") as file:
        del file["values/root/__dict__._mov_mean"]
    with pytest.warns(UserWarning, match="no value for root._mov_mean"):
        rm.BatchNormalize().load(tmp_path / "x.h5")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_holds_the_weights_once(tmp_path):
    """HDF5's own memory counts too, which tracemalloc would not see."""
    rm.Sequential([rm.Dense(1000, (1000,)) for _ in range(10)]).save(tmp_path / "m")
    script = (
        "import re, sys, h5py, renomlike as rm\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before = peak()\n"
        "rm.Sequential([rm.Dense(1000) for _ in range(10)]).load(sys.argv[1])\n"
        "print(peak() - before)"
    )
    root = Path(rm.__file__).parents[1]
    rise = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m"], cwd=root)
    assert int(rise) < 1.5 * 40_000  # Kilobytes.
