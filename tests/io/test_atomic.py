"""A save that fails or is killed leaves the old file."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import renomlike as rm

from .networks import network, snapshot, trained


@pytest.mark.parametrize("room", [0, 3000, 100_000, 405_000])
def test_a_full_disk_leaves_the_old_file(path, room):
    resource = pytest.importorskip("resource")
    before, model = path.read_bytes(), rm.Dense(100, input_size=(1000,))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for save in model.save, lambda path: rm.save_checkpoint(path, model, rm.Adam()):
        with pytest.raises(OSError, match="nothing was saved") as caught:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                save(path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and modes")
def test_saving_keeps_a_link_and_the_permissions(path):
    link, model, other = path.with_name("latest"), trained(network()), network()
    link.symlink_to(path)
    path.chmod(0o600)
    model.save(link)
    other.load(path)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert snapshot(other) == snapshot(model)


_KILLER = """
import os, signal, sys, time
import numpy as np
import renomlike as rm

path, model, opt = sys.argv[1], rm.Dense(100, input_size=(1000,)), rm.Adam()
with model.train():
    rm.sum(model(np.ones((1, 1000)))).grad().update(opt)

def save(number):
    model.params.w.copy_from(np.full((1000, 100), number))
    model.params.b.copy_from(np.full((1, 100), number))
    rm.save_checkpoint(path, model, opt) if number % 2 else model.save(path)

save(0)
start = time.perf_counter()
save(1)
duration, number = time.perf_counter() - start, 1
for kill in range(50):
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            while True:
                number += 1
                os.write(writer, b".")
                save(number)
        finally:
            os._exit(1)
    os.close(writer)
    os.read(reader, 1)
    time.sleep(duration * kill / 20)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    finished = number + len(os.read(reader, 1 << 16))
    os.close(reader)
    loaded = rm.Dense(100)
    loaded.load(path)
    (number,) = np.unique(np.concatenate([loaded.params.w, loaded.params.b])).astype(int)
    assert number in (finished, finished + 1)
    if number % 2:
        rm.load_checkpoint(path, loaded, rm.Adam())
print(kill + 1)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fifty_kills_during_saves_lose_nothing(tmp_path):
    command = [sys.executable, "-c", _KILLER, str(tmp_path / "run.h5")]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.stdout == "50\n", result.stderr
