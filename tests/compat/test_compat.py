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
    from renom.core import DEBUG_NODE_STAT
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
    assert DEBUG_NODE_STAT is renomlike.DEBUG_NODE_STAT and renom.operation.Node is renomlike.Node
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


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("import renom.utility.image.data_augmentation.flip", "RandomFlip"),
        ("from renom.utility.distributor import ImageClassificationDistributor", "Pillow"),
        ("from renom.utility import completion", "sklearn"),
        ("from renom.algorithm.image.detection.yolo import build_truth", "as a Model"),
        ("from renom.layers.function.conv2d import conv2d", "call the layer"),
        ("from renom.cuda import cuabs_forward", "elementwise"),
        ("from renom import Nothing", "manual"),
    ],
)
def test_what_is_missing_says_so_and_names_a_way(statement, advice):
    with pytest.raises(ImportError, match=f"does not provide renom.*{advice}"):
        exec(statement, {})


def test_a_program_can_build_on_pool_base_and_showmark():
    from renom.core.basic_ops import to_value
    from renom.debug_graph import showmark
    from renom.layers.function.pool2d import pool_base
    from renom.layers.function.utils import col2im, im2col

    @showmark
    class sum_pool(pool_base):
        @classmethod
        def _oper_cpu(cls, x, in_shape, out_shape, kernel, stride, padding):
            patches = im2col(to_value(x), out_shape[1:], kernel, stride, padding)
            result = cls._create_node(patches.sum((2, 3)))
            result.attrs._x = x
            return result

        def _backward_cpu(self, context, dy, **kwargs):
            patches = np.broadcast_to(dy[:, :, None, None], (1, 1, 2, 2, *dy.shape[2:]))
            self.attrs._x._update_diff(context, col2im(patches, (4, 4), (2, 2), (0, 0)), **kwargs)

    x = renom.Variable(np.arange(16).reshape(1, 1, 4, 4))
    y = sum_pool(x, 2, 2)
    assert y.as_ndarray().ravel().tolist() == [10, 18, 42, 50]
    assert (renom.sum(y).grad().get(x) == 1).all()
