"""A program's loops make neither kernels, plans nor memory grow with their length."""

import weakref

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda.lowering import fusion, launch, parts
from renomlike.cuda.runtime import compiler

from ..helpers import assert_close, record_launches

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

P, Q = (np.random.default_rng(seed).permutation(32) for seed in (0, 1))


def on_images(function):
    return lambda x: x + 0.1 * function(x.reshape(2, 8, 8, 8)).reshape(x.shape)


STEPS = {
    "two picks": lambda x: np.tanh(x[P] + 0.3 * x[Q]),
    "writing at ids": lambda x: rm.index_set(x, P[:8], np.tanh(x[P[:8]] + 0.3 * x[Q[:8]])),
    "residual pick": lambda x: x + 0.1 * np.sin(x[:, P]),
    "residual softmax": lambda x: x + rm.softmax(x),
    "residual group norm": on_images(lambda x: rm.group_normalize(np.sin(x), None, None, 2)),
    "coupling": lambda x: np.hstack([x[:, 16:] * np.cos(0.1 * x[:, :16]), x[:, :16]]),
    "small stencil": lambda x: x + 0.1 * np.sin(np.pad(np.roll(x, 1, 0), 1, "edge")[2:, 1:-1]),
    "norms of rows": lambda x: np.tanh(x) / np.linalg.norm(x, axis=1, keepdims=True),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_long_loop_takes_a_few_short_kernels(step, float64, monkeypatch):
    def gradient():
        x = start = rm.Variable(values)
        for _ in range(60):
            x = step(x)
        return np.sum(x * values).grad().get(start)

    def compiled(file, name, macros):
        texts.add(macros)
        assert len(macros) < 60_000 and len(texts) < 40
        return get(file, name, macros)

    values, texts, get = np.random.randn(32, 32), set(), compiler.get
    with rm.cuda.disable_cuda():
        expected = gradient()
    monkeypatch.setattr(compiler, "get", compiled)
    assert_close(gradient() / abs(expected).max(), expected / abs(expected).max(), 1e-8)


def test_filling_rows_keeps_no_whole_gradient_for_each():
    import cupy

    w, out = rm.Variable(np.ones(1024)), np.zeros((48, 1024))
    rows = [w * 1]
    for t in range(48):
        rows.append(rows[-1] * 0.5)
        out = rm.index_set(out, t, rows[-1])
    pool, used = cupy.get_default_memory_pool(), []
    with cupy.cuda.using_allocator(lambda n: used.append(pool.used_bytes()) or pool.malloc(n)):
        assert_close((out * out).sum().grad().get(w), np.full(1024, 2 / 3))
    assert max(used) - used[0] < 8 * out.nbytes


def test_a_trajectory_is_stacked_in_a_few_launches(monkeypatch):
    forces = rm.Variable(np.random.randn(6, 40, 10))

    def results():
        states = [forces[:, 0]]
        for t in range(1, 40):
            states.append(0.9 * states[-1] + forces[:, t])
        path = np.stack(states[::-1], -1)
        return path, (path * path).sum().grad().get(forces)

    with rm.cuda.disable_cuda():
        expected = results()
    launches = record_launches(monkeypatch)
    for value, reference in zip(results(), expected, strict=True):
        assert_close(value, reference)
    assert len(launches) < 20


def test_a_sequence_that_grows_needs_no_kernel_for_each_length(monkeypatch):
    def results(x):
        seen = x = rm.Variable(x)
        while len(seen) < 60:
            seen = np.concatenate([seen, np.sin(seen.mean(0, keepdims=True))])
        return seen, (seen * seen).sum().grad().get(x)

    x, texts, get = np.random.randn(20, 8), set(), compiler.get
    with rm.cuda.disable_cuda():
        expected = results(x)
    monkeypatch.setattr(compiler, "get", lambda *text: texts.add(text) or get(*text))
    for value, reference in zip(results(x), expected, strict=True):
        assert_close(value, reference)
    assert len(texts) < 20


def test_a_long_chain_of_slices_stays_short():
    x = np.random.randn(400, 3)
    rest = rm.Node(x).to_gpu()
    for _ in range(150):
        rest = rest[1:-1][::-1]
    assert rest._device.depth <= 3
    assert_close(rest, x[150:-150])


def test_a_value_that_outlives_steps_and_a_moving_window_need_no_new_plans(monkeypatch):
    series = np.random.randn(4, 200)
    x, w = rm.constant(series).to_gpu(), rm.Variable(np.eye(12))
    scale = rm.constant(np.arange(12))[None] * 2

    def step(k):
        loss = np.sum(x[:, k : k + 12] @ w * scale)
        assert_close(loss.grad().get(w), np.outer(series[:, k : k + 12].sum(0), range(0, 24, 2)))

    for k in range(12):
        step(k)
    monkeypatch.setattr(launch, "Schedule", None)
    for k in range(12, 24):
        step(k)


@pytest.mark.parametrize(
    "part",
    [
        lambda u: u[3, 5],
        lambda u: u[::16, 0],
        lambda u: u[[1, 2], [3, 4]],
        lambda u: u[::4][:, ::4],
        lambda u: (u * u).min(1),
        lambda u: u.max(1, keepdims=True),
        lambda u: (u[..., None] * np.arange(2.0)).sum(1),
        lambda u: np.stack([u[k, k] for k in range(9)]) + u[0, 1] + u[0, 2],
    ],
)
def test_small_parts_do_not_keep_their_arrays_for_ever(monkeypatch, part):
    monkeypatch.setattr(parts, "_ROUND", 1 << 16)
    monkeypatch.setattr(parts, "_TINY", 1 << 10)
    monkeypatch.setattr(parts, "_CHUNK", 1 << 10)
    monkeypatch.setattr(parts, "_MOST_WAITING", 1 << 14)
    values, wholes, probes = np.random.randn(64, 64), [], []
    for k in range(40):
        u = rm.constant(values + k).to_gpu()
        wholes.append(weakref.ref(u._device))
        probes.append(part(u) * 2)
    assert sum(whole() is not None for whole in wholes) <= 10
    for k, probe in enumerate(probes):
        assert_close(probe, 2 * part(values + k))


def test_a_part_of_all_pairs_stays_unstored(monkeypatch):
    monkeypatch.setattr(parts, "_ROUND", 0)
    x = rm.Node(np.linspace(0, 1, 400))
    bands = [np.exp((x[:, None] - x) / width)[:20] for width in (1, 2, 3)]
    assert all(fusion.is_waiting(band._device) for band in bands)
