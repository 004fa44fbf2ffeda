import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import renomlike as rm
from renomlike.cuda.cudnn import rnn
from renomlike.cuda.lowering import fusion
from renomlike.cuda.runtime import replay

from ...helpers import assert_close
from ..cases.rnn import gru_step, lstm_step, rnn_step, unrolled

CELLS = [rm.Rnn, rm.Lstm, rm.PeepholeLstm, rm.Gru]
LAYERS = {rm.SequenceRnn: rm.Rnn, rm.SequenceLstm: rm.Lstm, rm.SequenceGru: rm.Gru}
every_cell = pytest.mark.parametrize("kind", CELLS)
every_layer = pytest.mark.parametrize("kind", list(LAYERS))


def gradients(model, loss, **how):
    grads = loss.grad(**how)
    return {name: np.array(rm.to_value(grads.get(w))) for name, w in model.parameters().items()}


def assert_all_close(actual, expected, tol=1e-10):
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], tol)


def parts(state):
    return state if isinstance(state, tuple) else (state,)


def differentiate(layer, x, state=None, lengths=None):
    """Every result of a call, and every gradient of a function of them all."""
    x, state = rm.Variable(x), state and tuple(map(rm.Variable, state))
    with layer.train():
        y, last = layer(x, state and (state if len(state) == 2 else state[0]), lengths)
    results = y, *parts(last)
    weights = [np.cos(np.arange(r.size)).reshape(r.shape) for r in results]
    grads = sum(rm.sum(r * w) for r, w in zip(results, weights, strict=True)).grad()
    nodes = x, *(state or ()), *layer.params.values()
    return dict(enumerate(np.array(rm.to_value(a)) for a in (*results, *map(grads.get, nodes))))


@pytest.fixture
def cudnn_runs(gpu, monkeypatch):
    """The backward passes that went through cuDNN."""
    calls, real = [], rnn.api.cudnnRNNBackwardWeights_v8
    replay.forget()
    monkeypatch.setattr(rnn.api, "cudnnRNNBackwardWeights_v8", lambda *a: calls.append(real(*a)))
    return calls


# ---- Cells ----


def test_lstm_weights_have_renoms_layout():
    params = rm.PeepholeLstm(2, input_size=(3,)).params
    assert {k: w.shape for k, w in params.items()} == dict(w=(3, 8), wr=(2, 8), b=(1, 8), wc=(1, 6))
    assert params.b.tolist() == [[0, 0, 1, 1, 0, 0, 0, 0]]
    assert list(rm.Gru(2, input_size=(3,), ignore_bias=True).params) == ["w", "u"]


@every_cell
def test_two_sequences_in_one_graph(kind, device, float64):
    """F4."""
    cell, sequences = kind(4), np.random.randn(2, 2, 2, 3)

    def loss(sequence):
        cell.truncate()
        with cell.train():
            return rm.sum([cell(x) for x in sequence][-1])

    first, second = (gradients(cell, loss(sequence)) for sequence in sequences)
    both = gradients(cell, loss(sequences[0]) + loss(sequences[1]))
    assert_all_close(both, {name: first[name] + second[name] for name in first})


@every_cell
@pytest.mark.parametrize("used", [0, 1])
def test_state_is_a_constant_after_grad(kind, used, device, float64):
    """F10, also when the loss did not use the last step."""
    cell, xs = kind(4, input_size=(3,)), np.random.randn(3, 2, 3)
    twin = copy.deepcopy(cell)
    with cell.train():
        rm.sum([cell(x) for x in xs[:2]][used]).grad()
        carried = gradients(cell, rm.sum(cell(xs[2])))
    twin(xs[0]), twin(xs[1])
    with twin.train():
        assert_all_close(carried, gradients(twin, rm.sum(twin(xs[2]))))


def test_a_long_sequence_has_no_depth_limit(float64):
    """F10."""
    cell, x = rm.Rnn(1, initializer=rm.Constant(1), activation="relu"), np.ones((1, 1))
    with cell.train():
        for _ in range(3000):
            h = cell(x)
    assert gradients(cell, h)["b"] == 3000


@every_cell
def test_nothing_is_recorded_outside_train(kind):
    """F11."""
    cell = kind(2)
    assert not rm.sum(cell(np.ones((1, 3))) + cell(np.ones((1, 3)))).grad().variables


def test_chained_lstm_sizes_its_weights_by_the_features_and_resets(device, float64):
    """F9."""
    chain, cell, x = rm.ChainedLSTM(4), rm.Lstm(4), np.random.randn(2, 5, 3)
    chain(x)
    cell.copy_params(chain)
    assert chain.params.w.shape == (3, 16)
    assert_close(chain(x), [cell(x[:, t]) for t in range(5)][-1], 1e-10)


@every_cell
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cell: pickle.loads(pickle.dumps(cell))])
def test_a_copy_goes_on_from_the_same_state(kind, clone, device, float64):
    cell, x = kind(4), np.random.randn(2, 3)
    with cell.train():
        cell(x)
    twin = clone(cell)
    with twin.train():
        h = twin(x)
    assert_close(h, cell(x), 1e-12)
    grads = rm.sum(h).grad()
    assert grads.get(cell.params.w, None) is None
    assert np.any(rm.to_value(grads.get(twin.params.w)))


def test_a_new_batch_size_needs_truncate():
    model, x = rm.Sequential([rm.Lstm(2), rm.Gru(2)]), np.ones((3, 1))
    first = model(x)
    with pytest.raises(ValueError, match="1 samples but the carried state has 3; call truncate"):
        model(x[:1])
    model.truncate()
    assert_close(model(x[:1]), first[:1])


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: rm.Rnn(2, activation="gelu"), "activation must be one of"),
        (lambda: rm.SequenceRnn(2, slope=np.nan), "slope"),
        (lambda: rm.SequenceGru(2, 0), "num_layers"),
        (lambda: rm.SequenceGru(2, dropout_ratio=2), "dropout_ratio"),
        (lambda: rm.SequenceGru(2)(np.ones((2, 0, 3))), "at least one step"),
        (lambda: rm.SequenceGru(2)(np.ones((1, 2, 3)), lengths=[1.5]), "whole numbers"),
        (lambda: rm.Lstm(2, input_size=(3,))(np.ones((1, 4))), r"params.w is \(3, 8\).*\(4, 8\)"),
        (lambda: rm.TreeLstm(2)(np.ones((1, 2)), np.ones((3, 2))), "children"),
    ],
)
def test_bad_input(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call()


@pytest.mark.gpu
@every_cell
def test_the_gates_are_one_kernel_each_way(kind, gpu, monkeypatch):
    cell, x, files = kind(4, ignore_bias=True), rm.constant(np.ones((2, 3))), []
    cell(x)
    launch = fusion.Source.launch
    monkeypatch.setattr(
        fusion.Source, "launch", lambda s, f, *a, **k: files.append(f) or launch(s, f, *a, **k)
    )
    with cell.train():
        h = cell(x)
    assert files == ["blocks.cu"]
    h.grad(1)
    assert files.count("blocks.cu") == 2


# ---- Sequence layers ----


@every_layer
def test_agrees_with_the_cell(kind, device, float64):
    layer, cell, x = kind(4, input_size=(3,)), LAYERS[kind](4), np.random.randn(2, 3, 3)
    cell.params = {name[:-1]: w.copy() for name, w in layer.params.items()}
    with layer.train(), cell.train():
        y, steps = layer(x)[0], np.stack([cell(x[:, t]) for t in range(3)], 1)
    assert_close(y, steps, 1e-10)
    ours = {name[:-1]: d for name, d in gradients(layer, rm.sum(y * y)).items()}
    assert_all_close(ours, gradients(cell, rm.sum(steps * steps)))


@settings(max_examples=25)
@given(
    cell=st.sampled_from(["lstm", "gru", "tanh", "sigmoid", "relu", "leaky_relu"]),
    layers=st.integers(1, 3),
    directions=st.integers(1, 2),
    lengths=st.lists(st.integers(0, 4), min_size=1, max_size=3),
)
def test_any_stack_matches_a_plain_loop_and_finite_differences(
    cell, layers, directions, lengths, float64
):
    kinds = {"lstm": (rm.SequenceLstm, lstm_step), "gru": (rm.SequenceGru, gru_step)}
    kind, step = kinds.get(cell, (rm.SequenceRnn, rnn_step(cell)))
    layer = kind(2, layers, directions == 2, **({} if cell in kinds else {"activation": cell}))
    x, count = np.random.randn(len(lengths), 4, 3), 1 + (cell == "lstm")
    state = list(np.random.randn(count, layers * directions, len(lengths), 2))
    found = list(differentiate(layer, x, state, lengths).values())
    inputs = [x, *state, *map(rm.to_value, layer.params.values())]
    moves = [np.random.randn(*a.shape) for a in inputs]

    def moved(distance):
        x, *rest = (a + distance * move for a, move in zip(inputs, moves, strict=True))
        return unrolled(step, x, rest[:count], rest[count:], directions, lengths)

    for actual, expected in zip(found, moved(0), strict=False):
        assert_close(actual, expected, 1e-10)
    ends = [sum(r.ravel() @ np.cos(np.arange(r.size)) for r in moved(d)) for d in (1e-6, -1e-6)]
    slope = sum(np.sum(d * move) for d, move in zip(found[1 + count :], moves, strict=True))
    assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-6)


@pytest.mark.gpu
@every_layer
@pytest.mark.parametrize(("lengths", "size"), [(None, 34), (None, 8), ([2, 3, 1], 34)])
def test_cudnn_agrees_with_the_cpu(kind, lengths, size, gpu, float64, cudnn_runs):
    layer, x = kind(size, 2, True, ignore_bias=size == 8), np.random.randn(3, 4, 6)
    state = list(np.random.randn(1 + (kind is rm.SequenceLstm), 4, 3, size))
    with rm.cuda.disable_cuda():
        expected = differentiate(layer, x, state, lengths)
    assert_all_close(differentiate(layer, x, state, lengths), expected)
    assert_close(layer(x, tuple(state) if len(state) == 2 else state[0], lengths)[0], expected[0])
    assert len(cudnn_runs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("low", "tf32", "tol"),
    [(None, False, 1e-4), (None, True, 1e-2), ("bfloat16", False, 5e-2), ("float16", False, 1e-2)],
)
def test_cudnn_in_each_precision(low, tf32, tol, gpu, cudnn_runs):
    layer, x = rm.SequenceLstm(34, 2), np.random.randn(8, 3, 6)
    with rm.cuda.disable_cuda():
        expected = differentiate(layer, x)
    with rm.config.using(tf32=tf32), rm.autocast(low):
        found = differentiate(layer, x)
    assert_all_close(found, expected, tol)
    assert_close(found[0], expected[0], tol / 10)  # y is far smaller than 1.
    assert cudnn_runs


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activation", "lengths", "config"),
    [
        ("sigmoid", None, {}),
        ("tanh", [0, 2], {}),
        ("tanh", rm.GPUValue, {}),
        ("tanh", None, {"workspace_limit": 0}),
    ],
)
def test_what_cudnn_cannot_do_runs_on_the_cells(activation, lengths, config, gpu, cudnn_runs):
    layer, x = rm.SequenceRnn(4, 1, True, activation=activation), np.random.randn(2, 3, 3)
    on_device = lengths is rm.GPUValue
    with rm.cuda.disable_cuda():
        expected = differentiate(layer, x, None, [1, 2] if on_device else lengths)
    with rm.config.using(**config):
        lengths = rm.GPUValue(np.array([1, 2])) if on_device else lengths
        assert_all_close(differentiate(layer, x, None, lengths), expected, 1e-4)
    assert not cudnn_runs


@pytest.mark.gpu
def test_repeated_calls_are_replayed_on_new_values(gpu, float64, cudnn_runs):
    layer = rm.SequenceLstm(4, 2)
    for x, state in zip(np.random.randn(12, 2, 5, 3), np.random.randn(12, 2, 2, 2, 4), strict=True):
        with rm.cuda.disable_cuda():
            expected = differentiate(layer, x, list(state))
        assert_all_close(differentiate(layer, x, list(state)), expected)
        layer.params.wr0.copy_from(np.random.randn(4, 16))
    assert 0 < len(cudnn_runs) < 12


@pytest.mark.gpu
@pytest.mark.parametrize("length", [-1, 4])
def test_a_bad_length_on_the_device_is_reported(length, gpu):
    with pytest.raises(IndexError, match=f"index {length}"):
        rm.SequenceRnn(4)(np.ones((2, 3, 3)), lengths=rm.GPUValue(np.array([1, length])))


def test_values_beyond_a_length_are_ignored(device, float64):
    layer, x = rm.SequenceGru(4, 1, True), np.random.randn(2, 3, 3)
    expected = differentiate(layer, x, None, [1, 2])
    x[0, 1:] = x[1, 2:] = np.nan
    assert_all_close(differentiate(layer, x, None, [1, 2]), expected)


def test_a_kept_graph_gives_the_same_gradients_after_an_update(device, float64):
    layer = rm.SequenceLstm(4)
    with layer.train():
        y, (_, c) = layer(np.random.randn(2, 3, 3))
    loss = rm.sum(y) + rm.sum(c)
    first = gradients(layer, loss, detach_graph=False)
    rm.sum(y).grad(detach_graph=False).update()
    assert_all_close(gradients(layer, loss), first)


def test_state_passes_gradients_until_a_grad_has_gone_through_it(device, float64):
    """F10."""
    layer, x = rm.SequenceLstm(4), np.random.randn(2, 4, 3)
    with layer.train():
        whole = gradients(layer, rm.sum(layer(x)[0][:, 2:]))
        y, state = layer(x[:, :2])
        halves = gradients(layer, rm.sum(layer(x[:, 2:], state)[0]))
        y, state = layer(x[:, :2])
        rm.sum(y).grad()
        carried = gradients(layer, rm.sum(layer(x[:, 2:], state)[0]))
        cut = gradients(layer, rm.sum(layer(x[:, 2:], [s.as_ndarray() for s in state])[0]))
    assert_all_close(halves, whole)
    assert_all_close(carried, cut)


def test_a_loss_on_the_state_of_a_freed_call_is_an_error():
    layer = rm.SequenceGru(2)
    with layer.train():
        first, second = map(rm.sum, layer(np.ones((1, 2, 3))))
    first.grad()
    with pytest.raises(ValueError, match="freed"):
        second.grad()


def test_results_are_freed_without_the_collector():
    layer = rm.SequenceLstm(2)
    gc.disable()
    try:
        with layer.train():
            y, (h, c) = layer(np.ones((1, 2, 3)))
        alive = [weakref.ref(node) for node in (y, h, c)]
        del y, h, c
        assert [reference() for reference in alive] == [None] * 3
    finally:
        gc.enable()


def test_dropout_acts_between_the_layers_only(float64):
    layer, x = rm.SequenceLstm(4, 2, True, dropout_ratio=0.5), np.random.randn(2, 3, 3)
    state = tuple(np.random.randn(2, 4, 2, 4))
    y, (h, _) = layer(x, state)
    layer.set_models(inference=True)
    plain_y, (plain_h, _) = layer(x, state)
    assert_close(h[:2], plain_h[:2], 1e-12)
    assert np.all(y != 0) and not np.allclose(y, plain_y)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [None, np.array([9, 4])])
def test_a_captured_step_carries_its_state(lengths, gpu):
    def losses(wrap):
        np.random.seed(0)
        layer, opt, state = rm.SequenceLstm(4, 2), rm.Sgd(0.01), tuple(np.zeros((2, 2, 2, 4)))

        @wrap
        def step(x, state, lengths):
            with layer.train():
                y, state = layer(x, state, lengths)
            loss = rm.sum(y * y)
            loss.grad().update(opt)
            return loss, state

        for x in np.random.randn(5, 2, 9, 3):
            loss, state = step(x, state, lengths)
            yield float(loss)

    assert_close(list(losses(rm.capture)), list(losses(lambda step: step)), 1e-4)


def test_a_language_model_follows_pytorch(device, float64):
    torch = pytest.importorskip("torch")
    words, width = 11, 6
    model = rm.Model()
    model.table, model.lstm = (
        rm.Lookup(width, words),
        rm.SequenceLstm(width, 2, input_size=width),
    )
    model.out = rm.Dense(words, input_size=width)
    peer = {
        name: torch.tensor(w.as_ndarray(), requires_grad=True)
        for name, w in model.parameters().items()
    }
    opt, peer_opt = rm.Sgd(0.5, 0.9, nesterov=False), torch.optim.SGD(peer.values(), 0.5, 0.9)
    peer_lstm = torch.nn.LSTM(width, width, 2, batch_first=True).double()

    def reordered(weight):
        g, f, i, o = weight.T.chunk(4)
        return torch.cat([i, f, g, o]).squeeze(1)

    state = peer_state = None
    for text in np.random.randint(words, size=(20, 3, 6)):
        ids, labels = text[:, :-1], text[:, 1:].ravel()
        with model.train():
            y, state = model.lstm(model.table(ids), state)
            loss = rm.softmax_cross_entropy(model.out(y).reshape(-1, words), labels)
        loss.grad().update(opt)

        weights = {f"bias_hh_l{k}": torch.zeros(4 * width).double() for k in "01"}
        for ours, theirs in {"w": "weight_ih", "wr": "weight_hh", "b": "bias_ih"}.items():
            weights |= {f"{theirs}_l{k}": reordered(peer[f"lstm.{ours}{k}"]) for k in "01"}
        inputs = peer["table.w"][torch.tensor(ids)], peer_state
        y, peer_state = torch.func.functional_call(peer_lstm, weights, inputs)
        logits = y.reshape(-1, width) @ peer["out.w"] + peer["out.b"]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        peer_opt.zero_grad()
        expected.backward()
        peer_opt.step()
        peer_state = tuple(s.detach() for s in peer_state)
        assert abs(float(loss) - expected.item()) < 1e-6
