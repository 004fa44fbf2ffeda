"""State dicts both ways, and the files in which people keep them."""

import json

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .test_exchange import shaken

PAIRS = {
    "linear": (lambda nn: nn.Linear(4, 3), lambda: rm.Dense(3), (2, 4)),
    "conv": (lambda nn: nn.Conv2d(4, 3, (2, 3)), lambda: rm.Conv2d(3, (2, 3)), (2, 4, 3, 3)),
    "conv1d": (lambda nn: nn.Conv1d(4, 3, 2), lambda: rm.Conv1d(3, 2), (2, 4, 3)),
    "deconv": (lambda nn: nn.ConvTranspose2d(4, 3, 2), lambda: rm.Deconv2d(3, 2), (2, 4, 3, 3)),
    "batch": (lambda nn: nn.BatchNorm1d(4), rm.BatchNormalize, (2, 4)),
    "bare batch": (lambda nn: nn.BatchNorm1d(4, affine=False), rm.BatchNormalize, (2, 4)),
    "group": (lambda nn: nn.GroupNorm(2, 4), lambda: rm.GroupNormalize(group=2), (2, 4, 3, 3)),
    "layer": (lambda nn: nn.LayerNorm(4), rm.LayerNorm, (2, 3, 4)),
    "prelu": (lambda nn: nn.PReLU(4), rm.PRelu, (2, 4)),
    "gru cell": (lambda nn: nn.GRUCell(4, 3), lambda: rm.Gru(3), (2, 4)),
    "rnn cell": (lambda nn: nn.RNNCell(4, 3), lambda: rm.Rnn(3), (2, 4)),
    "gru": (lambda nn: nn.GRU(4, 3, batch_first=True), lambda: rm.SequenceGru(3), (2, 5, 4)),
    "lstm": (
        lambda nn: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
        lambda: rm.SequenceLstm(3, 2, bidirectional=True),
        (2, 5, 4),
    ),
}


def first(y):
    return y[0] if isinstance(y, tuple) else y


@pytest.mark.parametrize("name", PAIRS)
def test_weights_go_there_and_back(torch, device, name):
    make_theirs, make_ours, shape = PAIRS[name]
    source, target = (shaken(torch, make_theirs(torch.nn)) for _ in range(2))
    ours, x = make_ours(), torch.randn(shape)
    rm.load_pytorch(ours, source.state_dict())
    ours.set_models(inference=True)
    assert_close(first(ours(x.numpy())), first(source(x)).numpy())
    target.load_state_dict({key: torch.from_numpy(a) for key, a in rm.to_pytorch(ours).items()})
    assert_close(first(target(x)).numpy(), first(source(x)).numpy())


def test_a_batch_norm_without_affine_weights_stays_so():
    layer, statistics = rm.BatchNormalize(), {"running_mean": np.ones(2), "running_var": np.ones(2)}
    rm.load_pytorch(layer, statistics)
    with layer.train():
        rm.sum(layer(rm.Variable(np.random.randn(4, 2))) ** 3).grad().update(rm.Sgd())
    assert layer.params.w.tolist() == [[1, 1]] and layer.params.b.tolist() == [[0, 0]]


@pytest.mark.parametrize("layer", [rm.Dense(2), rm.WeightNormalize(2, input_size=(3,))])
def test_what_has_no_state_dict_is_refused(layer):
    with pytest.raises(ValueError, match="to_pytorch: .* at 'l0'"):
        rm.to_pytorch(rm.Sequential([layer]))


class Tied(rm.Model):
    def __init__(self):
        self.embed, self.head = rm.Lookup(3, 5), rm.Lookup(3, 5)
        self.head.params.w = self.embed.params.w


@pytest.mark.parametrize("kept", ["embed", "head"])
def test_a_tied_weight_may_be_stored_once(kept, tmp_path, safetensors):
    table = np.random.rand(5, 3)
    for load, name in (rm.load_pytorch, "weight"), (lambda m, p: rm.load_safetensors(p, m), "w"):
        safetensors.save_file({f"{kept}.{name}": table}, tmp_path / "f")
        load(model := Tied(), tmp_path / "f")
        assert model.head.params.w is model.embed.params.w
        assert_close(model.head.params.w, table)


def test_a_file_that_notes_a_tie_fills_two_layers(torch, tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    theirs[1].weight = theirs[0].weight
    pytest.importorskip("safetensors.torch").save_model(theirs, tmp_path / "f")
    ours, ids = rm.Sequential([rm.Lookup(3, 5), rm.Dense(5, ignore_bias=True)]), torch.arange(5)
    rm.load_pytorch(ours, tmp_path / "f")
    assert_close(ours(ids.numpy()), theirs(ids).numpy())


@pytest.fixture
def shards(tmp_path, safetensors):
    state = {"weight": np.random.rand(2, 3), "bias": np.random.rand(2)}
    files = {key: f"model-{k}-of-2.safetensors" for k, key in enumerate(state, 1)}
    for key, name in files.items():
        safetensors.save_file({key: state[key]}, tmp_path / name)
    (index := tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    return index, state


def test_a_sharded_checkpoint_loads_from_its_folder_or_its_index(shards):
    index, state = shards
    for path in index, index.parent:
        rm.load_pytorch(layer := rm.Dense(2), path)
        assert_close(layer.params.w, state["weight"].T)
        np.testing.assert_equal(rm.load_safetensors(path), state)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda index: index.with_name("model-2-of-2.safetensors").unlink(), "2-of-2.*missing"),
        (lambda index: index.with_name("model-2-of-2.safetensors").write_text("x"), "truncated"),
        (lambda index: index.write_text(index.read_text().replace("bias", "b")), "shard lacks"),
        (lambda index: index.write_text(index.read_text().replace("model-", "../")), "own folder"),
        (lambda index: index.unlink(), "several files"),
    ],
)
def test_a_broken_sharded_checkpoint_is_named(shards, spoil, words):
    spoil(shards[0])
    with pytest.raises(ValueError, match=words):
        rm.load_pytorch(rm.Dense(2), shards[0].parent)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_named_with_the_line_that_converts_it(torch, tmp_path, monkeypatch, zipped):
    theirs, ours = torch.nn.Linear(3, 2), rm.Dense(2)
    monkeypatch.chdir(tmp_path)
    torch.save(theirs.state_dict(), "m.pt", _use_new_zipfile_serialization=zipped)
    for path in "m.pt", ".":
        with pytest.raises(ValueError, match="PyTorch's own format") as caught:
            rm.load_pytorch(ours, path)
    line = str(caught.value).partition("with: ")[2].removesuffix(". Nothing was changed")
    pytest.importorskip("safetensors.torch")
    exec(line, {"torch": torch, "safetensors": pytest.importorskip("safetensors")})
    rm.load_pytorch(ours, ".")
    assert_close(ours.params.w, theirs.weight.detach().numpy().T)
