"""safetensors files, PyTorch's weights and the pretrained ResNet-18."""

import sys

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close


@pytest.fixture
def path(tmp_path, safetensors):
    return tmp_path / "重み.safetensors"


class Net(rm.Model):
    SERIALIZED = ("label",)

    def __init__(self, outputs=2):
        self.body = rm.Sequential([rm.Conv2d(3), rm.BatchNormalize(mode="feature"), rm.Flatten()])
        self.heads = [rm.Dense(outputs)]
        self.gain, self.label = rm.Variable(np.random.rand(1)), None

    def forward(self, x):
        return self.heads[0](self.body(x)) * self.gain


def trained(x, outputs=2):
    model = Net(outputs)
    with model.train():
        model(x)
    model.set_models(inference=True)
    return model


@pytest.mark.parametrize("built", [False, True])
def test_a_model_comes_back_from_safetensors(built, path, safetensors):
    x = np.random.randn(4, 1, 4, 4)
    model, other = trained(x), trained(x + 1) if built else Net()
    model.label = "digits"
    rm.save_safetensors(path, model)
    assert_close(safetensors.load_file(path)["body.l0.w"], model.body[0].params.w, 0)
    for array in rm.load_safetensors(path, other).values():
        array[...] = 0
    other.set_models(inference=True)
    assert_close(other(x), model(x), 0)
    assert other.label == "digits"


def test_plain_arrays_both_ways(path, safetensors):
    arrays = {"t": np.arange(6.0).reshape(2, 3).T, "n": np.int64(3), "node": rm.Variable([1, 2])}
    rm.save_safetensors(path, arrays)
    for key, array in rm.load_safetensors(path).items():
        assert array.dtype == arrays[key].dtype
        assert_close(array, arrays[key], 0)
    safetensors.save_file({"w": np.ones((3, 2), np.float16), "b": np.ones((1, 2))}, path)
    layer = rm.Dense(2)
    rm.load_safetensors(path, layer)
    assert_close(layer(np.ones((1, 3))), [[4, 4]], 0)


def test_bfloat16_arrives_as_float32(path, torch):
    values = torch.tensor([[1.5, -(2.0**100)]], dtype=torch.bfloat16)
    pytest.importorskip("safetensors.torch").save_file({"x": values, "y": torch.ones(1)}, path)
    assert rm.load_safetensors(path)["x"].tolist() == [[1.5, -(2.0**100)]]


def with_damaged_metadata(path):
    pytest.importorskip("safetensors.numpy").save_file({}, path, {"renomlike": "[]"})


@pytest.mark.parametrize(
    ("spoil", "pattern"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "truncated"),
        (lambda path: path.write_bytes(b"\xff" * 64), "not a safetensors"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda path: rm.Dense(1, 1).save(path), "an HDF5 file"),
        (lambda path: rm.save_safetensors(path, trained(np.ones((2, 1, 4, 4)), 5)), r"\(1\d?, 5\)"),
        (lambda path: rm.save_safetensors(path, {"fc.weight": np.ones(2)}), "load_pytorch"),
        (lambda path: rm.save_safetensors(path, {}), "nothing for"),
        (with_damaged_metadata, "metadata"),
    ],
)
def test_a_bad_file_changes_nothing(spoil, pattern, path):
    x = np.random.randn(4, 1, 4, 4)
    model = trained(x)
    before = model(x)
    rm.save_safetensors(path, trained(x))
    spoil(path)
    with pytest.raises(ValueError, match=pattern):
        rm.load_safetensors(path, model)
    assert_close(model(x), before, 0)


def test_a_refused_save_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="'x'"):
        rm.save_safetensors(path, {"x": "text"})
    assert path.read_bytes() == b"old"


def test_a_missing_package_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"renomlike\[exchange\]"):
        rm.load_safetensors(path)


def shaken(torch, module):
    """In inference mode, with no value left at its default."""
    for value in module.state_dict().values():
        if value.is_floating_point() and value.min() == value.max():
            value += torch.rand(value.shape) / 2
    return module.eval()


def test_pytorch_convolutional_network(torch, device):
    nn = torch.nn
    pairs = [
        (nn.Conv2d(2, 4, (3, 2), padding=1), rm.Conv2d(4, (3, 2), padding=1)),
        (nn.BatchNorm2d(4), rm.BatchNormalize(mode="feature")),
        (nn.PReLU(4), rm.PRelu()),
        (nn.ConvTranspose2d(4, 6, 2, groups=2), rm.Deconv2d(6, 2, groups=2)),
        (nn.GroupNorm(2, 6), rm.GroupNormalize(group=2)),
        (nn.Conv2d(6, 2, 3, bias=False), rm.ConvNd(2, 3, ignore_bias=True)),
        (nn.Flatten(), rm.Flatten()),
        (nn.Linear(24, 3), rm.Dense(3)),
        (nn.BatchNorm1d(3), rm.BatchNormalize()),
    ]
    theirs, ours = zip(*pairs, strict=True)
    theirs, ours = shaken(torch, nn.Sequential(*theirs)), rm.Sequential(ours)
    rm.load_pytorch(ours, theirs.state_dict())
    ours.set_models(inference=True)
    x = torch.randn(2, 2, 4, 4)
    assert_close(ours(x.numpy()), theirs(x).numpy(), 1e-4)


@pytest.mark.parametrize(
    ("kind", "layer", "bias"),
    [
        ("LSTM", rm.SequenceLstm, True),
        ("RNN", rm.SequenceRnn, True),
        ("GRU", rm.SequenceGru, False),
        ("GRU", rm.SequenceGru, True),
    ],
)
def test_pytorch_sequence_layers(torch, kind, layer, bias):
    theirs = getattr(torch.nn, kind)(3, 4, 2, bias=bias, batch_first=True, bidirectional=True)
    ours, x = layer(4, 2, bidirectional=True, ignore_bias=not bias), torch.randn(2, 5, 3)
    rm.load_pytorch(ours, theirs.state_dict())
    assert_close(ours(x.numpy())[0], theirs(x)[0].numpy())


def test_pytorch_lstm_cell(torch):
    theirs, ours, state = torch.nn.LSTMCell(3, 4), rm.Lstm(4), None
    rm.load_pytorch(ours, theirs.state_dict())
    for x in torch.randn(3, 2, 3):
        state = theirs(x, state)
        assert_close(ours(x.numpy()), state[0].numpy())


def test_pytorch_transformer_under_other_names(torch):
    class Encoder(rm.Model):
        def __init__(self):
            self.attend, self.norm1, self.norm2 = (
                rm.MultiHeadAttention(2),
                rm.LayerNorm(),
                rm.LayerNorm(),
            )
            self.linear1, self.linear2 = rm.Dense(16), rm.Dense(8)

        def forward(self, x):
            x = self.norm1(x + self.attend(x))
            return self.norm2(x + self.linear2(rm.relu(self.linear1(x))))

    nn = torch.nn
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    theirs = shaken(torch, nn.Sequential(nn.Embedding(5, 8), nn.Identity(), block))
    ours, words = rm.Sequential([rm.Lookup(8, 5), Encoder()]), torch.randint(5, (2, 6))
    rm.load_pytorch(ours, theirs.state_dict(), {"l1": "2", "l1.attend": "2.self_attn"})
    assert_close(ours(words.numpy()), theirs(words).numpy())


DENSE = {"weight": np.ones((2, 3)), "bias": np.ones(2)}
GRU = dict.fromkeys(["weight_ih", "weight_hh"], np.ones((3, 1)))


@pytest.mark.parametrize(
    ("layer", "weights", "names", "pattern"),
    [
        (rm.Dense(2), {}, None, "lacks weight"),
        (rm.Dense(2), DENSE | {"extra": np.ones(1)}, None, "no place for extra"),
        (rm.Dense(5), DENSE, None, r"\(3, 2\)"),
        (rm.Dense(2, ignore_bias=True), DENSE, None, "cannot have"),
        (rm.Dense(2), DENSE, {"fc": "0"}, "'fc'"),
        (rm.WeightNormalize(2), DENSE, None, "no counterpart"),
        (rm.Lstm(1), GRU, None, "4 blocks"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(layer, weights, names, pattern):
    with pytest.raises(ValueError, match=pattern):
        rm.load_pytorch(layer, weights, names)
    assert not layer.params


def reference_resnet18(torch, weights, x):
    f = torch.nn.functional

    def unit(x, conv, norm, stride=1):
        w = weights[f"{conv}.weight"]
        names = "running_mean", "running_var", "weight", "bias"
        h = f.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        return f.batch_norm(h, *(weights[f"{norm}.{name}"] for name in names))

    x = f.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, index in np.ndindex(4, 2):
        at, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
        h = unit(x, f"{at}.conv1", f"{at}.bn1", stride).relu()
        skip = x if stride == 1 else unit(x, f"{at}.downsample.0", f"{at}.downsample.1", 2)
        x = (unit(h, f"{at}.conv2", f"{at}.bn2") + skip).relu()
    return f.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def test_pretrained_resnet18_gives_pytorchs_logits(torch, safetensors):
    hub = pytest.importorskip("huggingface_hub")
    try:
        model = rm.ResNet18.pretrained("timm/resnet18.a1_in1k")
    except ConnectionError:
        pytest.skip("Hugging Face cannot be reached")
    file = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    weights = {key: torch.from_numpy(array) for key, array in safetensors.load_file(file).items()}
    x = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bilinear")
    expected = reference_resnet18(torch, weights, x).numpy()
    assert np.ptp(expected[0] - expected[1]) > 1
    np.testing.assert_allclose(model(x.numpy()).as_ndarray(), expected, rtol=0, atol=1e-3)

    tuned = rm.ResNet18.pretrained(file, classes=3)
    small = x[:1, :, :32, :32].numpy()
    assert tuned(small).shape == (1, 3)
    assert_close(tuned.features(small), model.features(small), 0)


def test_offline_message(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")

    def unreachable(*args):
        raise hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(hub, "hf_hub_download", unreachable)
    with pytest.raises(ConnectionError, match="cannot be reached.*pass that file's path"):
        rm.ResNet18.pretrained()


def test_a_missing_entry_shows_what_the_state_dict_has():
    weights = {"weight": np.ones((2, 3)), "bias": np.ones(2)}
    with pytest.raises(ValueError, match=r"pass its \['model'\]"):
        rm.load_pytorch(rm.Dense(2), {"epoch": 3, "model": weights})
    wrapped = {f"module.{name}": value for name, value in weights.items()}
    with pytest.raises(ValueError, match=r"module\.weight, module\.bias"):
        rm.load_pytorch(rm.Dense(2), wrapped)


def test_bfloat16_on_the_host_is_refused_by_name():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="bfloat16"):
        rm.from_dlpack(torch.ones(2, dtype=torch.bfloat16))
