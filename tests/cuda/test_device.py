"""The GPU switch, and what a training run can rely on."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda import machine, runtime

from ..helpers import assert_close

X, LABELS = np.random.default_rng(0).standard_normal((4, 2, 4, 4)), np.arange(4) % 3


def network():
    return rm.Sequential(
        [rm.Conv2d(4), rm.BatchNormalize(mode="feature"), rm.Relu(), rm.MaxPool2d(2), rm.Flatten()]
        + [rm.Dense(3)]
    )


def step(model, opt, x=X):
    with model.train():
        loss = rm.softmax_cross_entropy(model(x), LABELS[np.arange(len(x)) % 4])
    loss.grad().update(opt)
    return loss


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_importing_loads_no_gpu_library_and_no_optional_package():
    loaded = python("import sys, renomlike; print(*sys.modules)").stdout.split()
    heavy = {"cupy", "cuda", "cudnn", "torch", "numba", "mpi4py", "onnx", "matplotlib", "pandas"}
    assert not heavy & {name.partition(".")[0] for name in loaded}


def test_without_a_gpu_the_warning_gives_the_cause_and_the_command():
    done = python(
        "import sys; sys.modules['cupy'] = None; import renomlike as rm\n"
        "from renomlike.cuda import machine; machine._ask_driver = lambda found: None\n"
        "rm.set_cuda_active(True)\n"
        "step = lambda: None\n"
        "with rm.cuda.use_device(0): y = rm.Node(1) + 1\n"
        "print(rm.is_cuda_active(), y, rm.capture(step) is step)\n"
        "rm.cuda.release_mem_pool()"
    )
    assert done.stdout.split() == ["False", "2.0", "True"]
    assert "CuPy cannot be imported" in done.stderr
    folder = machine.survey().folder
    source = f'-e "{folder}' if folder else '"renomlike'
    assert f'pip install {source}[cuda12]"' in done.stderr


@pytest.mark.gpu
def test_the_context_managers_restore_the_state(gpu):
    with rm.cuda.disable_cuda():
        with rm.cuda.use_cuda():
            assert not rm.is_cuda_active()
        with pytest.raises(ValueError, match="not active"):
            rm.GPUValue([1])
    assert rm.is_cuda_active() and rm.cuda.cuGetDeviceCount() > rm.cuda.cuGetDevice()
    with pytest.raises(ValueError, match="no GPU 99"), rm.cuda.use_device(99):
        pass


@pytest.mark.gpu
def test_a_training_step_never_waits(gpu, monkeypatch):
    model, opt = network(), rm.Adam()
    monkeypatch.setattr(runtime, "download", lambda array: pytest.fail("read on the host"))
    losses = [step(model, opt) for _ in range(3)]
    monkeypatch.undo()
    assert float(losses[2]) < float(losses[0])


@pytest.mark.gpu
@pytest.mark.parametrize("autotune", [False, True])
def test_switching_device_keeps_weights_and_optimizer_state(gpu, autotune):
    rm.config.set(autotune=autotune)

    def run(devices):
        np.random.seed(0)
        model, opt = network(), rm.Sgd(0.05, 0.9)
        for on_gpu in devices:
            rm.set_cuda_active(on_gpu)
            loss = step(model, opt)
        return loss, model.l0.params.w, model.l1._mov_mean

    for mixed, plain in zip(run([0, 1, 1, 0, 1, 1]), run([0] * 6), strict=True):
        assert_close(mixed, plain, 1e-4)


def test_memory_stays_flat_over_1000_steps(device):
    def in_use():
        on_gpu = runtime.cupy.get_default_memory_pool().used_bytes() if device == "gpu" else 0
        # The runner's own thread receives lists of tests at any time.
        others = [tracemalloc.Filter(False, f"*{name}*") for name in ("xdist", "execnet")]
        traces = tracemalloc.take_snapshot().filter_traces(others).traces
        return sum(trace.size for trace in traces), on_gpu

    model, opt = network(), rm.Adam()
    for _ in range(50):
        step(model, opt)
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        step(model, opt)
        before = in_use()
        for _ in range(1000):
            step(model, opt)
        cycles = gc.collect()  # It also empties Python's free lists, which would count as growth.
        after = in_use()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert cycles == 0
    assert after[1] == before[1]
    assert after[0] - before[0] < 50_000


@pytest.mark.gpu
def test_running_out_of_memory_leaves_the_model_usable(gpu):
    model, opt, pool = network(), rm.Adam(), runtime.cupy.get_default_memory_pool()
    first = float(step(model, opt))
    before = model.l0.params.w.as_ndarray()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 2**20)
    try:
        with pytest.raises(MemoryError, match="out of GPU memory.*smaller batch"):
            step(model, opt, np.zeros((2**20, 2, 4, 4), np.float32))
    finally:
        pool.set_limit(size=0)
    assert_close(model.l0.params.w, before, 0)
    assert float(step(model, opt)) < first


@pytest.mark.gpu
def test_tf32_is_for_convolutions_only_unless_asked(gpu):
    a = np.random.randn(256, 256).astype(np.float32)

    def error(tf32):
        with rm.config.using(tf32=tf32):
            return np.abs((rm.Node(a) @ a).as_ndarray() - a.astype(np.float64) @ a).max()

    assert max(error(None), error(False)) < 5e-4 < error(True) < 0.1
