"""ReNom's import paths, and the command that runs a ReNom program."""

import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import renomlike
from renomlike import compat
from renomlike.compat.paths import MODULES

compat.install()
renom = importlib.import_module("renom")


def star(path):
    names = {}
    exec(f"from {path} import *", names)
    return names


@pytest.mark.parametrize("path", MODULES)
def test_each_path_has_its_names_and_passes_them_up(path):
    module, starred = importlib.import_module(path), star(path)
    for name in MODULES[path].split():
        assert getattr(module, name) is starred[name] is getattr(renom, name)
        assert name in dir(module)


def test_imports_that_programs_use():
    import renom.utility.distributor.distributor as distributors
    from renom.config import precision
    from renom.cuda.cuda import set_cuda_active
    from renom.cuda.gpuvalue import get_gpu
    from renom.layers.activation import relu
    from renom.layers.activation.relu import Relu
    from renom.layers.function.utils import tuplize
    from renom.utility import initializer
    from renom.utility.distributor import NdarrayDistributor

    assert (relu, Relu) == (renomlike.relu, renomlike.Relu)
    assert (set_cuda_active, get_gpu) == (renomlike.set_cuda_active, renomlike.get_gpu)
    assert initializer.HeNormal is renom.utility.initializer.HeNormal is renomlike.HeNormal
    assert NdarrayDistributor is distributors.NdarrayDistributor
    assert (precision, tuplize(3), renom.BATCH_NORMALIZE_FEATUREMAP) == (np.float32, (3, 3), 1)
    assert star("renom.optimizer")["GPUValue"] is renomlike.GPUValue
    assert renom.__version__ == "2.7.5"


def test_new_features_are_at_hand_but_a_star_import_does_not_bring_them():
    assert renom.no_grad is renomlike.no_grad
    assert renom.cuda.device_name is renomlike.cuda.device_name
    assert "no_grad" not in star("renom")
    assert star("renom")["cuda"] is renom.cuda


def test_precision_follows_the_setting(float64):
    assert renom.precision is renom.config.precision is np.float64


def test_unknown_names_are_refused():
    with pytest.raises(ModuleNotFoundError, match="renom.layers.nothing"):
        importlib.import_module("renom.layers.nothing")
    with pytest.raises(AttributeError, match="'renom.core' has no attribute 'Dense'"):
        _ = renom.core.Dense


def test_installing_twice_is_harmless_but_another_renom_is_not_replaced(monkeypatch):
    compat.install()
    assert sys.modules["renom"] is renom
    monkeypatch.setitem(sys.modules, "renom", types.ModuleType("renom"))
    with pytest.raises(ImportError, match="already imported"):
        compat.install()


def run(folder, *arguments, **environment):
    paths = [str(Path(renomlike.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return subprocess.run(
        [sys.executable, "-m", "renomlike.compat", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **environment},
        capture_output=True,
        text=True,
    )


def test_the_command_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/neighbour.py").write_text("import renom as rm\nx = rm.Variable([1])\n")
    (tmp_path / "job/main.py").write_text(
        "import sys\nfrom neighbour import x\nfrom renom.config import precision\n"
        "print(__name__, sys.argv, x.dtype, precision.__name__)\nsys.exit(3)\n"
    )
    done = run(tmp_path, "job/main.py", "-h", "--", "-m", RENOM_PRECISION="64")
    assert done.stdout == "__main__ ['job/main.py', '-h', '--', '-m'] float64 float64\n"
    assert done.returncode == 3


def test_the_command_runs_a_module_and_names_a_missing_script(tmp_path):
    (tmp_path / "job.py").write_text("import renom\nprint(renom.__version__)\n")
    assert run(tmp_path, "-m", "job").stdout == "2.7.5\n"
    done = run(tmp_path, "absent.py")
    assert done.returncode == 2
    assert "there is no file 'absent.py'" in done.stderr
