"""Who runs the six families: cuDNN first, ours by timing or on a refusal; and remembering it."""

import os
import subprocess
import sys

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import cublas, products
from renomlike.cuda.cudnn import (
    attention,
    backend,
    batch_norm,
    convolution,
    lrn,
    pooling,
    rnn,
    softmax,
)
from renomlike.cuda.runtime import autotune, cache, compiler, habits
from renomlike.cuda.runtime.binding import LibraryError, Refused
from renomlike.ops.nn import cudnn_op

from ..helpers import assert_close
from .test_kernels import channels_last

randn = np.random.randn
on_gpu = pytest.mark.gpu
FAMILIES = {
    "conv": (lambda: rm.Conv2d(4), backend.api, "BackendExecute", "BackendExecute"),
    "deconv": (lambda: rm.Deconv2d(4), backend.api, "BackendExecute", "BackendExecute"),
    "max": (lambda: rm.MaxPool2d(2), pooling.api, "PoolingForward", "PoolingBackward"),
    "average": (lambda: rm.AveragePool2d(2), pooling.api, "PoolingForward", "PoolingBackward"),
    "lrn": (lambda: rm.Lrn(a=0.2), lrn.api, "LRNCrossChannelForward", "LRNCrossChannelBackward"),
    "batch_norm": (
        lambda: rm.BatchNormalize(mode="feature"),
        batch_norm.api,
        "BatchNormalizationForwardTraining",
        "BatchNormalizationBackward",
    ),
    "softmax": (rm.Softmax, softmax.api, "SoftmaxForward", "SoftmaxBackward"),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def forget(monkeypatch):
    """Be as a new process."""
    monkeypatch.setitem(vars(rm.cuda.cudnn_handler()), "_methods", {})
    cudnn_op._choices().clear()
    products._plans().clear()
    attention._plans().clear()
    habits._problems().clear()
    journal = cache.Journal(cache.folder() / "test")
    monkeypatch.setattr(autotune, "_folder", cache.folder)
    monkeypatch.setattr(autotune, "_winners", lambda: journal)


@pytest.fixture
def fresh(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("RENOMLIKE_CACHE_DIR", str(tmp_path))
    forget(monkeypatch)
    yield
    cudnn_op._choices().clear()


def spy(monkeypatch, owner, *names):
    calls = []
    for name in set(names):

        def call(*args, name=name, real=getattr(owner, name), **kwargs):  # noqa: B008
            calls.append(name)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, call)
    return calls


def check(layer, layout=lambda x: x, shape=(2, 8, 4, 4)):
    """Both passes behind a pending ReLU, against the CPU."""
    model, x, found = rm.Sequential([layer]), randn(*shape), []
    for active in True, False:
        with rm.cuda.use_cuda(active), model.train():
            y = model(rm.relu(layout(source := rm.Variable(x))) + source * 0.1)
            found.append([y.as_ndarray(), rm.to_value(rm.sum(np.sin(y)).grad().get(source))])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 1e-4)


@on_gpu
@each_family
@pytest.mark.parametrize("layout", [lambda x: x, channels_last], ids=["nchw", "nhwc"])
def test_without_timing_cudnn_runs_both_passes(fresh, monkeypatch, family, layout):
    make, api, *names = FAMILIES[family]
    calls = spy(monkeypatch, api, *(f"cudnn{name}" for name in names))
    check(make(), layout)
    assert len(calls) >= 2 and [calls[0], calls[-1]] == [f"cudnn{name}" for name in names]
    calls.clear()
    with rm.config.using(use_cudnn=False):
        check(make(), layout)
    assert not calls


@on_gpu
@each_family
@pytest.mark.parametrize("which", [2, 3], ids=["forward", "backward"])
def test_a_refusal_falls_back_and_any_other_error_is_raised(fresh, monkeypatch, family, which):
    make, api = FAMILIES[family][:2]

    def fail(*args):
        raise error

    monkeypatch.setattr(api, f"cudnn{FAMILIES[family][which]}", fail)
    error = LibraryError("CUDNN_STATUS_EXECUTION_FAILED", 5000)
    with pytest.raises(LibraryError, match="EXECUTION_FAILED"):
        check(make())
    error = Refused("CUDNN_STATUS_NOT_SUPPORTED")
    check(make())


@on_gpu
@pytest.mark.parametrize("family", list(FAMILIES)[2:])
@pytest.mark.parametrize("winner", ["cudnn", "ours"])
def test_the_timing_decides(fresh, monkeypatch, family, winner):
    def seconds(run, candidate, best):
        run(candidate)
        return 1.0 if ("_cudnn" in candidate[0].__name__) == (winner == "cudnn") else 2.0

    rm.config.set(autotune=True)
    monkeypatch.setattr(autotune, "_seconds", seconds)
    make, api, *names = FAMILIES[family]
    check(make(), channels_last)
    calls = spy(monkeypatch, api, *(f"cudnn{name}" for name in names))
    check(make(), channels_last)
    assert len(calls) == (2 if winner == "cudnn" else 0)


@on_gpu
def test_timing_moves_the_running_statistics_once(fresh):
    rm.config.set(autotune=True)
    layer, x = rm.BatchNormalize(momentum=0.5), randn(6, 3)
    with layer.train():
        layer(x)
    assert_close(layer._mov_mean, x.mean(0, keepdims=True) / 2)


@on_gpu
def test_another_process_or_batch_size_neither_searches_nor_compiles(fresh, monkeypatch):
    rm.config.set(autotune=True)
    layers = [rm.Conv2d(32, 3, 1), rm.BatchNormalize(mode="feature"), rm.MaxPool2d(2, stride=2)]
    model = rm.Sequential([*layers, rm.Conv2d(64, 1), rm.Flatten(), rm.Dense(16), rm.Softmax()])
    x = randn(32, 3, 16, 16)

    def step(samples):
        with model.train():
            loss = rm.sum(model(x[:samples]) ** 2)
        return loss.as_ndarray(), rm.to_value(loss.grad().get(layers[0].params.w))

    first = step(32)
    step(31)
    forget(monkeypatch)
    calls = spy(monkeypatch, autotune, "fastest"), spy(monkeypatch, backend, "plans")
    compiled = compiler._module.cache_info().misses
    for actual, expected in zip(step(32), first, strict=True):
        assert_close(actual, expected, 1e-4)
    assert calls == ([], [])
    step(27)
    assert not calls[0] and compiler._module.cache_info().misses == compiled


@on_gpu
def test_only_so_many_plans_are_kept(fresh, monkeypatch):
    monkeypatch.setattr(convolution, "_MOST_METHODS", 4)
    monkeypatch.setattr(products, "_MOST_PLANS", 4)
    w = rm.Variable(np.ones((16, 8, 3)))

    def gradient(x):
        return rm.sum(rm.conv(x, w)[0].T @ w[:, :, 0]).grad().get(w)

    captured, first = rm.capture(gradient), randn(1, 8, 20)
    for length in range(21, 27):
        for run, x in [(gradient, randn(1, 8, length)), *[(captured, first)] * 4]:
            found = rm.to_value(run(x))
            assert_close(found[0, :, 2], 8 * x[0, :, 2:].sum(1), 1e-2)
    assert len(rm.cuda.cudnn_handler()._methods) <= 8 and len(products._plans()) <= 4


def attend(steps):
    """Checks both passes in bfloat16 against the CPU."""
    qkv, found = randn(3, 2, 2, steps, 64), []
    for active in True, False:
        with rm.cuda.use_cuda(active), rm.autocast("bfloat16"):
            y = rm.attention(*(source := rm.Variable(qkv)), causal=True)
            found.append([y.as_ndarray(), rm.to_value(rm.sum(y * y).grad().get(source))])
    for actual, expected in zip(*found, strict=True):
        assert_close(actual, expected, 3e-2)


@on_gpu
def test_attention_compiles_for_its_first_length_and_keeps_that_on_disk(fresh, monkeypatch):
    pytest.importorskip("cudnn")
    built = spy(monkeypatch, attention, "_describe")
    for steps in 128, 40, 77:
        attend(steps)
    assert len(built) == len(attention._plans()) == 2
    forget(monkeypatch)
    attend(128)
    assert len(built) == 2 == sum(plan[0] is not None for plan in attention._plans().values())


@on_gpu
@pytest.mark.parametrize("timed", [False, True])
def test_depthwise_engines_compile_for_one_shape_and_are_kept_on_disk(fresh, monkeypatch, timed):
    rm.config.set(autotune=timed)
    w, calls = randn(32, 1, 3, 3), spy(monkeypatch, cache, "save")

    def step(samples):
        x, found = randn(samples, 32, 20, 20), []
        for active in True, False:
            with rm.cuda.use_cuda(active), rm.autocast("bfloat16"):
                y = rm.conv(*(inputs := [rm.Variable(x), rm.Variable(w)]), None, 1, 1, 1, 32)
                found.append([y.as_ndarray(), *map(rm.to_value, map(y.grad(x).get, inputs))])
        for actual, expected in zip(*found, strict=True):
            assert_close(actual, expected, 3e-2)

    step(8)
    compiled = len(calls)
    step(7)
    forget(monkeypatch)
    step(8)
    assert len(calls) == compiled <= 3


def test_a_later_shape_is_compiled_for_once_it_is_a_habit(monkeypatch):
    problems = {}
    monkeypatch.setattr(habits, "_problems", lambda: problems)

    def step(shape):
        answers = {habits.is_worth_compiling("attention", shape, 1e-3) for _ in range(12)}
        rm.sum(rm.Variable([1.0])).grad()
        return all(answers)

    assert habits.is_worth_compiling("attention", 100, 0)
    assert [step(shape) for shape in (1, 2, 1, 2, 1, 3, 3, 3)] == [False] * 7 + [True]
    answers = [habits.is_worth_compiling("attention", 4, 0.06) for _ in range(5)]
    assert answers == [False] * 4 + [True]


def test_a_saved_plan_that_is_damaged_or_cannot_be_written_is_missing(tmp_path):
    path = tmp_path / "new" / "plan"
    cache.save(path, b"a b\0")
    assert cache.load(path) == b"a b\0"
    path.write_bytes(path.read_bytes()[:-1])
    cache.save(path / "below a file", b"c")
    assert cache.load(path) is cache.load(path / "below a file") is None


@on_gpu
def test_a_type_that_the_card_lacks_names_float16(fresh, monkeypatch):
    monkeypatch.setattr(cublas.api, "cublasLtMatmulAlgoGetHeuristic", lambda *args: None)
    with rm.autocast("bfloat16"), pytest.raises(ValueError, match=r'8\.0.*"float16"'):
        rm.Dense(3)(randn(2, 4))


def test_the_binding_tells_a_refusal_by_its_status():
    pytest.importorskip("nvidia.cudnn")
    descriptor = lrn.api.create("cudnnCreateLRNDescriptor")
    with pytest.raises(Refused) as refusal:
        lrn.api.cudnnSetLRNDescriptor(descriptor, 99, 1.0, 1.0, 1.0)
    assert refusal.value.status // 1000 == 2


def test_journals_share_a_file_and_skip_what_is_damaged(tmp_path):
    path = tmp_path / "new" / "journal"
    one, other = cache.Journal(path), cache.Journal(path)
    one.put("a", "engine 1")
    other.put("b", "engine 2")
    one.put("c", "engine 3")
    path.write_bytes(b"\xff\0\n" + path.read_bytes().replace(b"engine 2", b"engine 7")[:-1])
    other.put("d", "ours")
    assert list(map(cache.Journal(path).get, "abcd")) == ["engine 1", None, None, "ours"]


def test_a_journal_that_cannot_be_written_serves_its_process(tmp_path):
    (tmp_path / "file").touch()
    journal = cache.Journal(tmp_path / "file" / "journal")
    journal.put("a", "ours")
    assert journal.get("a") == "ours"


def test_cupy_loads_though_its_cache_cannot_be_written(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "file").touch()
    script = "from renomlike.cuda.runtime import cupy; cupy.ndarray"
    settings = os.environ | {"CUPY_CACHE_DIR": str(tmp_path / "file" / "kernels")}
    subprocess.run([sys.executable, "-c", script], env=settings, check=True)


@on_gpu
@pytest.mark.parametrize("algorithm", ["standard", "persistent", None])
@pytest.mark.parametrize("layer", [rm.SequenceLstm, rm.SequenceGru])
def test_a_small_recurrent_network_is_right_by_either_algorithm(
    fresh, monkeypatch, layer, algorithm
):
    rm.config.set(autotune=True)
    monkeypatch.setattr(autotune, "recall", lambda problem: algorithm)
    monkeypatch.setattr(rnn, "_cache", lambda cache={}: cache)
    calls = spy(monkeypatch, rnn.api, "cudnnRNNForward")
    model, x, found = layer(20, 2, bidirectional=True), randn(5, 7, 3), []
    for active in False, True, True, True:
        with rm.cuda.use_cuda(active), model.train():
            y = model(source := rm.Variable(x))[0]
            grads = np.sin(y).sum().grad()
            parts = y, *map(grads.get, [source, *model.parameters().values()])
            found.append(np.concatenate([rm.to_value(part).ravel() for part in parts]))
        assert_close(found[-1], found[0], 1e-4)
    assert calls and (algorithm or len(calls) > 3)


@on_gpu
def test_a_candidate_that_is_expected_to_lose_is_not_tried(fresh):
    tried = []
    candidates = {name: name for name in ("first", "slow", "quick")}
    autotune.fastest(("test",), candidates, tried.append, {"slow": 60.0, "quick": -1.0})
    assert set(tried) == {"first", "quick"}
