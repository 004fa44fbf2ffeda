"""ONNX export, checked by running the file in onnxruntime."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.compat import signatures
from renomlike.io.onnx.trace import at_inference, trace

from ..helpers import assert_close


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


class Net(rm.Model):
    """``function(self, *inputs)``, with the given layers as attributes."""

    def __init__(self, function, **layers):
        self.function = function
        vars(self).update(layers)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def floats(*sample):
    return lambda n: np.random.randn(n, *sample).astype(np.float32)


def ids(size, *sample):
    return lambda n: np.random.randint(size, size=(n, *sample))


def as_given(x):
    return x if x.dtype == bool else rm.Node(x)


def leaves(result):
    return [n for item in result for n in leaves(item)] if type(result) is tuple else [result]


@pytest.fixture
def check(tmp_path, onnx):
    """Export with weights that are all different, and compare at several batch sizes."""
    onnxruntime = pytest.importorskip("onnxruntime")

    def check(model, *draws, batches=(4, 1, 11), **options):
        path = tmp_path / "model.onnx"
        with model.train():
            model(*[as_given(draw(4)) for draw in draws])
        for node in model.parameters().values():
            if np.ptp(node.as_ndarray()) == 0:
                node.copy_from(node.as_ndarray() + 0.2 * np.random.randn(*node.shape))
        rm.export_onnx(model, tuple(draw(4) for draw in draws), path, **options)
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        model.set_models(inference=True)
        for batch in batches:
            inputs = [draw(batch) for draw in draws]
            names = [each.name for each in session.get_inputs()]
            actual = session.run(None, dict(zip(names, inputs, strict=True)))
            model.truncate()
            for a, b in zip(actual, leaves(model(*map(as_given, inputs))), strict=True):
                assert_close(a, b, 1e-4)
        return session

    return check


def test_cnn(check):
    """F14: kernels are flipped, and each side of each axis has its padding."""
    layers = [
        rm.Conv2d(4, (3, 2), padding=(1, 2)),
        rm.BatchNormalize(mode="feature"),
        rm.Relu(),
        rm.MaxPool2d(2, stride=2),
        rm.Flatten(),
        rm.Dropout(),
        rm.Dense(3),
        rm.Softmax(),
    ]
    session = check(rm.Sequential(layers), floats(2, 6, 5), batches=(4, 1))
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("input", ["batch", 2, 6, 5])]
    assert [(y.name, y.shape) for y in session.get_outputs()] == [("output", ["batch", 3])]


def test_resnet(check):
    check(rm.ResNet18(10), floats(3, 33, 33), batches=(4, 1))


@pytest.mark.parametrize("cell", [rm.Lstm, rm.PeepholeLstm, rm.Gru, rm.Rnn])
def test_language_model_of_step_cells(check, cell):
    def run(net, words):
        steps = [net.cell(net.embed(words[:, t : t + 1])) for t in range(words.shape[1])]
        return net.out(np.stack(steps, 1))

    session = check(Net(run, embed=rm.Embedding(4, 9), cell=cell(5), out=rm.Dense(9)), ids(9, 3))
    assert session.get_inputs()[0].type == "tensor(int64)"


@pytest.mark.parametrize(
    "layer",
    [
        lambda: rm.SequenceLstm(4, 2, bidirectional=True, dropout_ratio=0.5),
        lambda: rm.SequenceLstm(4, ignore_bias=True),
        lambda: rm.SequenceGru(4, 2, bidirectional=True),
        lambda: rm.SequenceRnn(4, 2, bidirectional=True, activation="leaky_relu", slope=0.3),
        lambda: rm.SequenceRnn(4, activation="sigmoid"),
        lambda: rm.ChainedLSTM(4),
    ],
)
def test_sequence_layers(check, layer):
    check(layer(), floats(5, 3))


def test_lstm_with_its_state_as_inputs(check):
    def run(net, x, h, c):
        return net.lstm(x, (h.swapaxes(0, 1), c.swapaxes(0, 1)))

    check(Net(run, lstm=rm.SequenceLstm(4, 2)), floats(5, 3), floats(2, 4), floats(2, 4))


def test_transformer(check):
    def block(net, h):
        h = h + net.attend(net.first(h))
        return h + net.feed(net.second(h))

    def run(net, words):
        h = net.words(words) + net.places(np.arange(words.shape[1]))
        return net.out(net.blocks(h).reshape(-1, 8))

    blocks = [
        Net(
            block,
            first=rm.LayerNorm(),
            attend=rm.MultiHeadAttention(2, causal=causal),
            second=rm.RMSNorm(),
            feed=rm.Sequential([rm.Dense(16), rm.Gelu(), rm.Dense(8)]),
        )
        for causal in (True, False)
    ]
    layers = {"words": rm.Lookup(8, 11), "places": rm.Lookup(8, 6), "out": rm.Dense(11)}
    check(Net(run, blocks=rm.Sequential(blocks), **layers), ids(11, 6))


def test_cross_attention_with_a_query_that_sees_nothing(check):
    mask = np.tri(3, 5, -1, dtype=bool)
    net = Net(lambda net, x, m: net.layer(x, m, mask=mask), layer=rm.MultiHeadAttention(2))
    check(net, floats(3, 4), floats(5, 4))


IMAGE_LAYERS = {
    "grouped": lambda: rm.GroupConv2d(6, 2, 1, 2, 2, groups=2),
    "cover_all": lambda: rm.Conv2d(2, 3, stride=3, cover_all=True, ignore_bias=True),
    "unflipped": lambda: rm.ConvNd(2, 3),
    "deconv": lambda: rm.Deconv2d(2, (3, 2), padding=1, stride=2, groups=2),
    "deconv_larger": lambda: rm.Deconv2d(2, 3, stride=2, output_size=(16, 12)),
    "max_pool": lambda: lambda x: rm.max_pool2d(x - 5, 3, 2, 1, ceil_mode=True),
    "average_pool": lambda: lambda x: rm.average_pool2d(x, 3, 2, 1, ceil_mode=True),
    "l2_pool": lambda: rm.L2PoolNd(2),
    "channel_pool": lambda: rm.ChannelPool(2),
    "global_pool": rm.GlobalAveragePool,
    "lrn": lambda: rm.Lrn(4, 2, 0.5),
    "nearest": lambda: rm.upsample,
    "linear": lambda: lambda x: rm.upsample(x, 1.5, mode="linear"),
    "batch_norm": lambda: rm.BatchNormalize(ignore_bias=True),
    "layer_normalize": rm.LayerNormalize,
    "group_norm": lambda: rm.GroupNormalize(group=2),
    "l2_norm": rm.L2Norm,
    "weight_norm": lambda: rm.WeightNormalize(3),
    "prelu": rm.PRelu,
    "maxout": lambda: rm.Maxout(3),
}


@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_layers(check, name):
    check(rm.Sequential([IMAGE_LAYERS[name]()]), floats(4, 7, 6))


def test_activations(check):
    names = (
        "relu relu6 clipped_relu leaky_relu elu selu sigmoid hard_sigmoid tanh hard_tanh softplus "
        "softsign swish mish gelu softmax log_softmax"
    )
    functions = [rm.Gelu(approximate=True), *(getattr(rm, name) for name in names.split())]
    check(Net(lambda _, x: tuple(f(4 * x) for f in functions)), floats(20))


class Cube(rm.Pointwise):
    @staticmethod
    def forward(xp, x):
        return xp.where(x != 0, x**3, 1) * (x < 1)


def test_numpy_formulas_and_a_users_elementwise_op(check):
    def run(_, x):
        token = np.broadcast_to(rm.Node(np.arange(4.0)), (len(x), 1, 4))
        return (
            np.concatenate([token, x, np.zeros(x.shape)], 1),
            x[:8, ::-2, None, -1],
            x[..., [2, 0]],
            np.pad(x, ((0, 0), (1, 2), (0, 1))),
            np.exp(np.pad(x, ((0, 0), (1, 0), (2, 1)), constant_values=-np.inf)),
            rm.index_set(x, np.s_[:, [2, 0, 2]], 2 * x),
            rm.index_add(x, np.s_[..., [1, 1, 3]], x[..., :3]),
            rm.index_set(x, np.s_[:, 1:, :2], x[:, :2, 2:]),
            x.transpose(0, 2, 1) @ np.arange(3.0),
            x.mean(0) + x.sum() + rm.logsumexp(x, (0, 2))[:, None],
            x.std(1) * x.max(1) - x.min(1),
            np.cumsum(np.sin(x), 1) @ x.swapaxes(1, 2),
            np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))[:, :, ::2],
            np.einsum("nij,nkj->nik", x, x),
            np.clip(np.maximum(x, -x / 2), 0.1, 1) ** 1.5,
            np.where(np.arange(4) < 2, x, 7).astype(np.float64),
            rm.sum([x, x], 0),
            Cube(x),
            x,
        )

    check(Net(run), floats(3, 4))


def test_convolutions_of_numpy_and_scipy(check):
    signal = pytest.importorskip("renomlike.scipy.signal")

    def run(_, x):
        kernel = np.arange(6.0).reshape(1, 2, 3)
        return np.convolve(x[:, 0, 0], [2]), signal.convolve(x, kernel, method="direct")

    check(Net(run), floats(3, 4))


@pytest.mark.parametrize("ufunc", [np.logaddexp, np.maximum, np.minimum, np.multiply])
def test_long_running_totals(ufunc, check):
    check(Net(lambda _, x: ufunc.accumulate(x, 1)), floats(37, 2))


def test_a_fixed_batch(check, tmp_path):
    model = Net(lambda _, x: x.reshape(4, 6))
    with pytest.raises(ValueError, match="batch of 2.*free_batch=False"):
        rm.export_onnx(model, np.zeros((4, 2, 3)), tmp_path / "x.onnx")
    assert check(model, floats(2, 3), batches=[4], free_batch=False).get_inputs()[0].shape[0] == 4


class Doubled(rm.UnaryOp):
    @classmethod
    def _oper_cpu(cls, x):
        return 2 * x.as_ndarray()


@pytest.mark.parametrize(
    ("function", "error", "pattern"),
    [
        (np.sort, TypeError, r"Sort at .*test_onnx.py:\d+"),
        (Doubled, TypeError, "Doubled"),
        (np.cbrt, TypeError, "np.cbrt"),
        (rm.dropout, TypeError, "dropout is random"),
        (lambda x: x * (x > 0), TypeError, r"test_onnx.py:\d+ takes values"),
        (lambda x: x + x.as_ndarray(), TypeError, "freeze"),
        (lambda x: x + np.asarray(x), ValueError, "Add at .*changes with the input"),
        (lambda x: rm.relu(np.asarray(x)), ValueError, "no output depends"),
        (lambda x: x / len(x), ValueError, "free_batch=False"),
        (lambda x: np.stack(list(x)), ValueError, "changes with the batch"),
        (lambda x: x[:, -100::-1], TypeError, "backward slice"),
        (lambda x: "label", TypeError, "returns a str"),
    ],
)
def test_what_cannot_be_exported_is_an_error_that_loses_nothing(
    function, error, pattern, tmp_path, onnx
):
    """F14."""
    path, model = tmp_path / "old.onnx", rm.Sequential([rm.Dropout(), rm.Dense(2), function])
    path.write_bytes(b"old")
    with pytest.raises(error, match=pattern):
        rm.export_onnx(model, np.zeros((1, 3)), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    assert not any(each.inference for each in model.iter_models())


@pytest.mark.parametrize("x", [np.zeros((0, 3)), 1.0, (np.zeros((1, 3)), np.zeros((2, 3))), "x"])
def test_bad_examples(x, tmp_path, onnx):
    with pytest.raises((ValueError, TypeError), match="export_onnx"):
        rm.export_onnx(rm.Dense(2), x, tmp_path / "x.onnx")


def test_renoms_form_names_the_graph(tmp_path, onnx):
    signatures.export_onnx(
        "mine", rm.Dense(2), rm.Variable(np.ones((1, 3))), str(tmp_path / "x.onnx")
    )
    assert onnx.load(tmp_path / "x.onnx").graph.name == "mine"


@pytest.mark.gpu
def test_tracing_reads_weights_that_only_the_gpu_has(gpu):
    layer = rm.Dense(2, (3,), initializer=rm.Constant(1))
    with layer.train():
        rm.sum(layer(np.full((1, 3), 5))).grad().update()
    with at_inference(layer):
        product = trace(layer, [np.zeros((1, 3))]).steps[0]
    assert_close(product.inputs[1], np.full((3, 2), -4))
    assert rm.is_cuda_active()


@pytest.mark.parametrize("free_batch", [True, False])
def test_a_mask_taken_from_the_input_is_never_frozen(tmp_path, onnx, free_batch):
    padded = Net(lambda m, x: m.table(x) * (np.asarray(x) != 0)[..., None], table=rm.Lookup(4, 9))
    gated = Net(lambda m, x: x * (np.asarray(x) > 0))
    for model, x in (padded, np.array([[3, 5, 0]])), (gated, np.zeros((1, 6))):
        with pytest.raises(ValueError, match="input's values"):
            rm.export_onnx(model, x, tmp_path / "model.onnx", free_batch=free_batch)


@pytest.mark.parametrize("pad", [1, 2, 999])
def test_a_mask_for_another_padding_id_is_refused(tmp_path, onnx, pad):
    model = Net(
        lambda m, x: m.table(x) * (np.asarray(x) != pad)[..., None], table=rm.Lookup(4, 1000)
    )
    with pytest.raises(ValueError, match="input's values"):
        rm.export_onnx(model, np.array([[3, 4, 5]]), tmp_path / "model.onnx")


def test_the_file_is_never_wrong_for_the_examples_own_size(tmp_path, onnx):
    model = Net(lambda m, x: np.concatenate([x[i : i + 16] * 2 for i in range(0, len(x), 16)]))
    with pytest.raises(ValueError, match="changes with the batch"):
        rm.export_onnx(model, np.ones((20, 6)), tmp_path / "model.onnx")


@pytest.mark.parametrize("scale", [1e-9, 1e-2, 0.1])
def test_log1p_and_expm1_keep_their_digits_near_zero(check, scale):
    def function(model, x):
        return np.log1p(x * scale) / scale, np.expm1(x * scale) / scale, np.logaddexp(x * 99, 0)

    check(Net(function), floats(6))


def flags(*sample):
    return lambda n: np.random.rand(n, *sample) < 0.6


MASKED = {
    "attention": lambda m, x, mask: m.attend(x, mask=mask[:, None, None, :]),
    "pairs": lambda m, x, mask: m.attend(x, mask=(mask[:, None] & mask[..., None])[:, None]),
    "constant": lambda m, x, mask: m.attend(
        x, mask=np.expand_dims(mask, (1, 2)) | np.eye(5, dtype=bool)
    ),
    "where": lambda m, x, mask: np.where(~mask[..., None], -1e9, x).max(1),
    "rm.where": lambda m, x, mask: rm.where((mask == 0).reshape(-1, 5, 1), x, 2 * x),
    "mean": lambda m, x, mask: (x * mask[..., None]).sum(1) / (mask.sum(1, keepdims=True) + 1),
    "floats": lambda m, x, mask: (
        (1 - mask.astype(np.float32))[..., None] * x + mask.any(1)[:, None, None]
    ),
}


@pytest.mark.parametrize("use", MASKED)
def test_a_boolean_mask_is_an_input(check, use):
    model = Net(MASKED[use], attend=rm.MultiHeadAttention(2, causal=use == "pairs"))
    assert check(model, floats(5, 4), flags(5)).get_inputs()[1].type == "tensor(bool)"


@pytest.mark.parametrize("use", [lambda x, mask: x * np.array(mask), lambda x, mask: x[mask]])
def test_a_boolean_mask_that_is_not_followed_is_refused(use, tmp_path, onnx):
    example = np.ones((2, 3)), np.eye(2, 3, dtype=bool)
    with pytest.raises((ValueError, TypeError), match="export_onnx"):
        rm.export_onnx(Net(lambda m, *inputs: use(*inputs)), example, tmp_path / "x.onnx")


def test_the_logarithm_of_a_small_sigmoid(check):
    check(Net(lambda m, x: np.log(rm.sigmoid(x - np.arange(0, 80, 10)))), floats(8))


def test_a_gru_with_a_bias_inside_its_reset_gate(check):
    layer, cell = rm.SequenceGru(4, input_size=(3,)), rm.Gru(4, input_size=(3,))
    layer.params.b0, cell.params.b = (rm.Variable(np.random.randn(2, 12)) for _ in range(2))
    model = Net(
        lambda m, x: (m.layer(x)[0], m.cell(x[:, 0]) + m.cell(x[:, 1])), layer=layer, cell=cell
    )
    check(model, floats(5, 3))


@pytest.mark.parametrize("layer", [rm.MaxPoolNd(2), rm.AveragePoolNd(2)])
def test_pooling_over_four_axes_is_refused(layer, tmp_path, onnx):
    with pytest.raises(TypeError, match="4 spatial axes"):
        rm.export_onnx(rm.Sequential([layer]), np.ones((1, 1, 3, 3, 3, 3)), tmp_path / "x.onnx")


def test_the_example_may_be_a_frame_with_columns_of_several_kinds(tmp_path, onnx):
    pandas, onnxruntime = pytest.importorskip("pandas"), pytest.importorskip("onnxruntime")
    frame, model = pandas.DataFrame({"area": [1.5, 2.0], "new": [True, False]}), rm.Dense(1)
    rm.export_onnx(model, frame, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(session.run(None, {"input": frame.to_numpy(np.float32)})[0], model(frame))
