"""The shape of the package: its imports, its public names and its wheel."""

import ast
import inspect
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import renomlike as rm

ROOT = Path(__file__).parent.parent
# Models save themselves, so the file formats that they use come before the layers.
LAYERS = """
    config base expr cpu cuda core ops io.atomic io.hdf5 layers optimizers transforms io data tools
    training models scipy compat
""".split()


def layer_of(parts):
    names = ".".join(parts[:2]), *parts[:1]
    return next((LAYERS.index(name) for name in names if name in LAYERS), len(LAYERS))


def imports_of(path):
    """The dotted names that a module imports, anywhere in its text."""
    package = path.relative_to(ROOT).parent.parts
    for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(statement, ast.Import):
            yield from (alias.name.split(".") for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            base = package[: len(package) - statement.level + 1] if statement.level else ()
            module = statement.module.split(".") if statement.module else []
            yield from ([*base, *module, alias.name] for alias in statement.names)


def test_imports_go_one_way():
    wrong = []
    for path in (ROOT / "renomlike").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts[1:]
        for top, *rest in imports_of(path):
            later = layer_of(rest) > layer_of(parts) and parts[0] != "compat"
            upwards = top == "renomlike" and later
            gpu = top in ("cupy", "cupyx", "cuda", "cudnn") and parts[0] != "cuda"
            if upwards or gpu or top in ("torch", "jax", "transformers"):
                wrong.append(f"{path.relative_to(ROOT)}: {'.'.join([top, *rest])}")
    assert wrong == []


def test_public_names_have_examples():
    public = {name: getattr(rm, name) for name in rm.__all__}
    documented = {name: value for name, value in public.items() if callable(value)}
    assert [
        n for n, value in documented.items() if ">>>" not in (inspect.getdoc(value) or "")
    ] == []


def test_the_wheel_ships_the_kernels_and_runs_from_any_folder(tmp_path):
    pytest.importorskip("build")
    source = tmp_path / "source"
    for folder in ("renomlike", "cuda"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {p.name for p in (tmp_path / "site").iterdir() if not p.suffix} == {"renomlike"}

    code = (
        "import sys; sys.path.insert(0, 'site'); from renomlike import demo\n"
        "from renomlike.cuda.runtime import compiler\n"
        "demo.main(['--cpu', '--epochs', '1']); print(compiler.folder())"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Test accuracy" in done.stdout, done.stderr
    shipped = tmp_path / done.stdout.splitlines()[-1]
    assert shipped.is_relative_to(tmp_path / "site" / "renomlike")
    assert {p.name for p in shipped.iterdir()} == {p.name for p in (ROOT / "cuda").iterdir()}
