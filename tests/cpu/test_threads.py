"""Work that threads share gives the bits that one thread gives, whatever else the process does."""

import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import renomlike as rm
from renomlike.cpu import blas, threads

from ..helpers import assert_close

pytest.importorskip("numba")
limits = pytest.importorskip("threadpoolctl").threadpool_limits
special = pytest.importorskip("scipy.special")
IMAGES = np.random.default_rng(0).standard_normal((9, 40, 30, 50), np.float32)
IDS = np.arange(100) ** 2 % 9

FUNCTIONS = {
    "product": lambda x: x * x,
    "sine": np.sin,
    "sums": lambda x: x.sum((0, 2, 3), keepdims=True) + x.sum(0) + x.sum(),
    "running": lambda x: np.cumsum(x, 1) + np.cumsum(x, 3),
    "moves": lambda x: np.concatenate([np.roll(x, (3, -4), (1, 3)), x[:, ::-1]], 2),
    "transpose": lambda x: x.reshape(360, -1).T.reshape(-1),
    "rows": lambda x: x.reshape(9, -1)[IDS, :5000],
    "pools": lambda x: rm.max_pool2d(x, 3, 2, 1) + rm.average_pool2d(x, 2, 2, 0),
    "convolution": lambda x: rm.conv(x, x[:, :, :3, :3], stride=2, padding=1),
    "stacks": lambda x: x @ x[0].swapaxes(1, 2),
    "spectra": lambda x: np.fft.irfft2(np.fft.rfft2(x) * 1j) + np.fft.fft(x, axis=1).real,
    "sorted": lambda x: np.sort(x, 1) + np.maximum.accumulate(x, 3),
    "special": lambda x: special.xlogy(x, 9 + x[0, :, :1]) + special.sici(x + 9)[1],
    "tables": special.erf,
    "halves": lambda x: x.astype(np.float16).astype(np.float32),
    "solvers": lambda x: np.linalg.inv(x.swapaxes(1, 2)[..., :40] + 30 * np.eye(40)),
    "tiny solvers": lambda x: np.linalg.inv(x.reshape(-1, 3, 3) + 9 * np.eye(3)),
    "eigenvalues": lambda x: np.linalg.eigvalsh(x[..., :15, :15].astype(float)),
    "attention": lambda x: rm.attention(x, x * 0.1, x, causal=True),
    "depthwise": lambda x: rm.conv(x, x[0, :, None, :3, :3], groups=40),
}


def blas_threads():
    return min(each.get_num_threads() for each in blas._libraries())


def results(name):
    x = rm.Variable(IMAGES)
    y = FUNCTIONS[name](x)
    return y.as_ndarray(), y.grad(np.cos(np.arange(y.size)).reshape(y.shape)).get(x)


def assert_same(first, second):
    assert all(map(np.array_equal, first, second))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_number_of_threads_changes_no_bit(name):
    with limits(1):
        alone = results(name)
    with limits(5):
        assert_same(results(name), alone)
    rm.config.set(use_numba=False)
    for fast, plain in zip(alone, results(name), strict=True):
        assert_close(fast, plain, 1e-5)


def test_several_callers_and_a_forked_child():
    with limits(3):
        expected = results("sums")
        with ThreadPoolExecutor(3) as callers:
            for each in callers.map(results, ["sums"] * 12):
                assert_same(each, expected)
        with warnings.catch_warnings(action="ignore"):  # Other libraries object to forking.
            children = multiprocessing.get_context("fork").Pool(1)
        with children:
            assert_same(children.apply_async(results, ["sums"]).get(60), expected)
        assert_same(results("sums"), expected)


def test_tasks_run_side_by_side_with_one_blas_thread_each():
    meeting, seen = threading.Barrier(3, timeout=60), []

    def task(_):
        meeting.wait()
        seen.append((threads.count(), blas_threads(), np.geterr()["divide"]))

    with limits(3), np.errstate(divide="raise"):
        threads.each(task, range(3), 1 << 30)
        assert seen == [(1, 1, "raise")] * 3 and blas_threads() == 3


def test_a_tasks_error_reaches_the_caller():
    with limits(2):
        with pytest.raises(ZeroDivisionError):
            threads.each(lambda n: 1 / n, range(-5, 5), 1 << 30)
        assert blas_threads() == 2


@pytest.mark.parametrize(("rows", "expected"), [(200, 1), (600, 3)])
def test_only_large_factorings_wake_the_threads_of_blas(rows, expected, monkeypatch):
    seen, cholesky = [], np.linalg.cholesky
    with limits(3):
        monkeypatch.setattr(np.linalg, "cholesky", lambda a: seen.append(blas_threads()) or a)
        cholesky(rm.Node(np.eye(rows)))
        assert seen == [expected] and blas_threads() == 3


def test_holds_on_blas_end_in_any_order_and_thread_and_with_a_fork():
    with limits(3), ThreadPoolExecutor(1) as other:
        other.submit(blas.hold, "first").result()
        blas.hold("second")
        other.submit(blas.release, "first").result()
        held = blas_threads(), threads.count()
        with warnings.catch_warnings(action="ignore"):
            children = multiprocessing.get_context("fork").Pool(1)
        blas.release("second")
        with children:
            assert (*held, blas_threads(), children.apply(blas_threads)) == (1, 3, 3, 3)


def test_a_busy_crew_changes_no_bit():
    def products():
        x = rm.Node(IMAGES.reshape(1080, 500))
        heads = x.reshape(1, 4, 270, 500) * 0.1
        return [y.as_ndarray() for y in (x[:333] @ x[:500, :77], rm.attention(heads, heads, heads))]

    with limits(3):
        expected = products()
        with threads._crews[0].busy:
            assert_same(products(), expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_meets_one_blas_thread_throughout(workers):
    def transform(x, y, rng):
        return x, np.full(len(x), blas_threads())

    data = rm.NdarrayDistributor(np.ones((6, 2)), np.ones(6), transform=transform, workers=workers)
    with limits(3), warnings.catch_warnings(action="ignore"):
        assert {y[0] for _, y in data.batch(1)} == {1} and blas_threads() == 3
