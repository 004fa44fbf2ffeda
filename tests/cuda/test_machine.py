"""Machines that we do not have: each problem is named, with the command that mends it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from renomlike.cuda.machine import PIP, Card, Library, Machine

ROOT = Path(__file__).parents[2]
H100, V100, K80 = Card("H100", (9, 0)), Card("V100", (7, 0)), Card("K80", (3, 7))
BOTH = dict.fromkeys(["cupy-cuda12x", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "torch"], "1")


def machine(cuda=13, driver=(13, 0), card=H100, cudnn=(9, 19), packages=(), **others):
    libraries = {name: Library((1,), cuda, f"/{name}") for name in ("CuPy", "NVRTC", "cuBLASLt")}
    libraries["cuDNN"] = Library(cudnn, cuda, "/cuDNN")
    return Machine(driver, None, [card], 1, libraries | others, dict(packages))


@pytest.mark.parametrize(
    "sound", [machine(), machine(12), machine(12, (12, 0)), machine(12, card=V100, cudnn=(9, 10))]
)
def test_a_sound_machine_has_no_problem(sound):
    assert sound.problems() == sound.hazards() == []


@pytest.mark.parametrize(
    ("faulty", "expected"),
    [
        (machine(CuPy="no module"), r'CuPy cannot be imported.*install "renomlike\[cuda13\]"$'),
        (machine(12, (12, 4), CuPy="no module"), r'"renomlike\[cuda12\]"$'),
        (machine(CuPy="-", packages={"nvidia-cudnn-cu12": "9"}), r'"renomlike\[cuda12\]"$'),
        (machine(cuDNN="unknown", packages={"cuda-pathfinder": "1.6.1"}), "pathfinder>=1.7"),
        (machine(cuDNN="no such file"), r"cuDNN cannot be loaded \(no such file\)"),
        (machine(13, (12, 8)), r"need CUDA 13, but the driver runs 12.8.*\[cuda12\]"),
        (machine(12, (11, 8)), "only CUDA 11.8.*driver 525"),
        (machine(13, card=V100), r'V100 .* 7.0, too old for CUDA 13.*\[cuda12\]" .*<9.11"'),
        (machine(12, card=V100), 'too old for cuDNN 9.19.*install "nvidia-cudnn-cu12<9.11"'),
        (machine(12, card=K80, cudnn=(9, 1)), "K80 has compute capability 3.7, and the least"),
        (machine(12, cudnn=(8, 9)), "/cuDNN is cuDNN 8.9, not 9"),
        (
            machine(12, packages=BOTH, cuBLASLt=Library((13, 1), 13, "/cu13")),
            r"CuPy for CUDA 12.*cuBLASLt for CUDA 13 \(/cu13\).*uninstall -y cupy-cuda12x "
            r'nvidia-cudnn-cu12 nvidia-cudnn-cu13; .*pip install "renomlike\[cuda13\]" torch==1$',
        ),
    ],
)
def test_a_problem_is_named_with_its_remedy(faulty, expected):
    (problem,) = faulty.problems()
    assert re.search(expected, str(problem))


def test_a_checkout_that_is_not_installed_is_named_by_its_folder():
    faulty = machine(CuPy="no module")
    faulty.folder = Path("clone")
    assert faulty.problems()[0].remedy == f'{PIP} install -e "clone[cuda13]"'
    assert sys.executable in PIP


def test_wheels_that_own_the_same_files_are_named():
    (hazard,) = machine(packages=BOTH).hazards()
    assert "nvidia-cudnn-cu12 and nvidia-cudnn-cu13" in hazard.cause


DRIVER = """
#include <string.h>
#include <stdlib.h>
int cuInit(int flags) { return atoi(getenv("STATUS")); }
int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
int cuGetErrorString(int status, const char** text) { *text = "version mismatch"; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "GTX 1080"); return 0; }
int cuDeviceGetAttribute(int* value, int which) { *value = which == 75 ? 6 : 1; return 0; }
"""


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """Runs Python beside a stand-in for the driver, with a CuPy that does not import."""
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("needs Linux and gcc")
    folder = tmp_path_factory.mktemp("driver")
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    (folder / "cupy.py").write_text("raise OSError('half installed')")
    paths = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(folder)}

    def run(status, *arguments):
        env = os.environ | paths | {"STATUS": str(status)}
        command = [sys.executable, "-W", "always", *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT)

    return run


@pytest.mark.parametrize(
    ("status", "reason"), [(0, "half installed"), (803, "version mismatch"), (100, None)]
)
def test_a_gpu_that_cannot_be_used_says_why_once(broken, status, reason):
    code = "import renomlike as rm\nfor _ in range(3): rm.set_cuda_active(rm.has_cuda())"
    done = broken(status, "-c", code)
    assert done.returncode == 0
    assert done.stderr.count("<string>:2: RuntimeWarning") == (reason is not None)
    assert reason is None or reason in done.stderr


def test_the_doctor_reports_a_broken_install(broken):
    done = broken(0, "-m", "renomlike.doctor")
    assert done.returncode == 1 and not done.stderr
    for text in "CUDA up to 12.4", "GTX 1080, compute capability 6.1", "on the CPU is right":
        assert text in done.stdout
    assert '[cuda12]" "nvidia-cudnn-cu12<9.11"' in done.stdout


@pytest.mark.parametrize("place", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_the_doctor_runs_a_convolution(place):
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if place == "CPU" else {})
    command = [sys.executable, "-m", "renomlike.doctor"]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT, check=True)
    assert f"a convolution on the {place} is right" in done.stdout


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("580.65.06, 9.0", '".[demo,cuda13]"'),
        ("595.1, 12.0", '".[demo,cuda13]"'),
        ("550.54.15, 8.6", '".[demo,cuda12]"'),
        ("580.65.06, 7.0", '".[demo,cuda12]" "nvidia-cudnn-cu12<9.11"'),
        ("470.57.02, 7.5", '".[demo]"'),
        ("No devices were found", '".[demo]"'),
    ],
)
def test_make_picks_the_extra_that_suits_the_driver(answer, expected, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["make", "-n", "demo", "GPU=auto", f"VENV={tmp_path}/venv"]
    plan = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT, check=True)
    assert any(line.strip().endswith(expected) for line in plan.stdout.splitlines())
