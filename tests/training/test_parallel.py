"""MPI runs in subprocesses only, because it can be started just once per process."""

import copy
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda.runtime import nccl
from renomlike.training.job import Job

from ..helpers import assert_close
from . import ranks

MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpiexec and mpi4py"
)
ENVIRONMENT = {
    "PYTHONPATH": str(Path(rm.__file__).parent.parent),
    "OMP_NUM_THREADS": "1",
    # Open MPI otherwise refuses containers, which run as root and may have few cores.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def launch(count, program, folder):
    """The job's exit status and output. A job that hangs fails the test."""
    command = [MPIEXEC, "-n", str(count), sys.executable, ranks.__file__, folder, program.__name__]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = os.environ | ENVIRONMENT
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            raise
    return job.returncode, output.decode()


@needs_mpi
@pytest.mark.parametrize("count", [2, 4])
def test_ranks_match_one_process_on_the_whole_batch(count, tmp_path, float64):
    status, output = launch(count, ranks.trains, tmp_path)
    assert status == 0, output
    found = [dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(count)]
    model, expected = ranks.train(0, False)
    for name, values in expected.items():
        assert_close(found[0][name], values, 1e-9)
        for other in found[1:]:
            np.testing.assert_array_equal(other[name], found[0][name])
    assert np.concatenate([each["rows"] for each in found]).tolist() == list(range(7))
    assert [(each["once"], each["sees_file"]) for each in found] == [(10, True)] * count
    assert [path.name for path in tmp_path.glob("*.h5")] == ["saved-by-0.h5"]
    loaded = ranks.Net()
    loaded.load(tmp_path / "saved-by-0.h5")
    assert_close(loaded(ranks.X), model(ranks.X), 1e-9)


@needs_mpi
@pytest.mark.parametrize(
    ("program", "message"),
    [
        (ranks.raises, "KeyError: 'no such data'"),
        (ranks.exits_early, "rank 1 is at the end of the program"),
        (ranks.builds_another_model, "differ in the parameters ['b', 'w']"),
    ],
)
def test_a_failing_rank_ends_the_job(program, message, tmp_path):
    status, output = launch(2, program, tmp_path)
    assert status != 0
    assert message in output


@needs_mpi
def test_ranks_share_their_state_and_weigh_labels_as_one_process_does(tmp_path):
    status, output = launch(2, ranks.agrees_with_one_process, tmp_path)
    assert status == 0, output


def test_without_mpiexec_it_trains_alone(float64):
    (model, found), (_, expected) = ranks.train(0, True), ranks.train(0, False)
    assert (model.rank, model.size) == (0, 1)
    assert "mpi4py.MPI" not in sys.modules
    for name, values in expected.items():
        assert_close(found[name], values, 1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_device_gradients_go_through_nccl(precision, gpu, monkeypatch):
    sizes, real = [], nccl.Communicator.sum
    monkeypatch.setattr(nccl.Communicator, "sum", lambda c, a: sizes.append(a.size) or real(c, a))
    rm.config.set(precision=precision)
    model = rm.DataParallel(rm.Sequential([rm.Dense(4), rm.Dense(3)]), bucket_bytes=90)
    with model.train():
        grads = rm.sum(model(np.random.randn(2, 3))).grad()
    weights = list(model.parameters().values())
    gradients = [grads.get(w).as_ndarray() for w in weights]
    expected = [w.as_ndarray() - 0.5 * d for w, d in zip(weights, gradients, strict=True)]
    model.average(grads).update(rm.Sgd(0.5, 0))
    for w, values in zip(weights, expected, strict=True):
        assert_close(w, values, 1e-6)
    assert sizes == ([16, 16] if precision == np.float32 else [12, 4, 12, 4])


def test_it_stands_in_for_the_model():
    inner = rm.Sequential([rm.Dense(2)])
    model = rm.DataParallel(inner)
    model.inference = True
    assert inner.inference and model[0] is inner.l0 and model.l0 is inner.l0
    assert_close(model(np.ones((1, 3))), inner(np.ones((1, 3))))
    with pytest.raises(TypeError, match="wrapped"):
        copy.deepcopy(model)


def test_shard_takes_nested_arrays_and_lists_of_rows():
    model = ranks.small()
    model.rank, model.size = 1, 2
    x, rows = model.shard({"a": (np.arange(3), None), "b": ("x", "y", "z")}, list(np.eye(3, 4)))
    assert x == {"a": ([2], None), "b": ("z",)} and np.array_equal(rows, [[0, 0, 1, 0]])


def test_weights_made_behind_its_back_are_an_error():
    model = rm.DataParallel(rm.Dense(2))
    with model.wrapped.train():
        grads = rm.sum(model.wrapped(np.ones((1, 3)))).grad()
    with pytest.raises(ValueError, match=r"\['w', 'b'\] were made outside its train"):
        model.average(grads)


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: rm.DataParallel(rm.Dense(1), 4), ValueError, "mpiexec -n 4 python"),
        (lambda: rm.DataParallel(rm.relu), TypeError, "needs a Model"),
        (lambda: rm.DataParallel(rm.Dense(1), bucket_bytes=0), ValueError, "bucket_bytes"),
        (lambda: ranks.small().shard([1, 2], [3]), ValueError, r"lengths \[2, 1\]"),
        (lambda: ranks.small().average(rm.Grads(), 0), ValueError, "every rank has 0 rows"),
        (lambda: ranks.small().average(rm.Node(1)), TypeError, r"loss.grad\(\)"),
        (lambda: ranks.small().mean(1.0, -1), ValueError, "rows"),
    ],
)
def test_bad_input(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


def test_mpiexec_without_mpi4py_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match=r"renomlike\[mpi\]"):
        Job()


@pytest.mark.parametrize(
    ("variables", "refused"),
    [
        ({"NTASKS": 4, "PROCID": 0, "STEP_NUM_TASKS": 4}, True),
        ({"NTASKS": 4, "PROCID": 3}, True),
        ({"NTASKS": 4, "PROCID": 0}, False),  # The batch script itself.
        ({"NTASKS": 4, "PROCID": 0, "STEP_NUM_TASKS": 1}, False),
    ],
)
def test_tasks_of_srun_that_mpi_cannot_see_are_refused(monkeypatch, variables, refused):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    if refused:
        with pytest.raises(RuntimeError, match="srun started 4 tasks.*--mpi=pmix"):
            Job()
    else:
        assert Job().size == 1


def test_each_local_rank_takes_its_own_gpu(monkeypatch):
    for name, value in {"has_cuda": True, "cuGetDeviceCount": 4, "cuGetDevice": 0}.items():
        monkeypatch.setattr(rm.cuda.switch, name, lambda value=value: value)
    job = Job()
    job.size, job.rank, job.local_rank = 8, 6, 2
    assert job.own_gpu() == 2
