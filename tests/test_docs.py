"""The manual: its examples run, its reference is complete, and its site builds."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import renomlike as rm

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's ``python`` blocks, on their own line numbers. ``py`` blocks are fragments."""
    text = page.read_text(encoding="utf-8")
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        first = text.count("\n", 0, block.start(2))
        for number, line in enumerate(block[2].splitlines(), first):
            lines[number] = line.removeprefix(block[1])
    return "\n".join(lines)


PAGES = [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if script_of(p).strip()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """Each page has its own process, because examples change global settings."""
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(script_of(page), encoding="utf-8")
    seeded = (
        "import numpy, runpy; numpy.random.seed(0)\n"
        f"runpy.run_path({script.name!r}, run_name='__main__')"
    )
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": search, "CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "Agg"}
    done = subprocess.run(
        [sys.executable, "-c", seeded],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    missing = re.search(r"No module named '(\w+)'\n\Z", done.stderr)
    if missing and not missing[1].startswith("renom"):
        pytest.skip(f"needs {missing[1]}")
    assert done.returncode == 0, done.stderr


def test_the_reference_has_every_public_name():
    pages = runpy.run_path(ROOT / "docs" / "hooks" / "reference.py")["pages"]()
    text = "".join(pages.values())
    names = [f"rm.{name}" for name in rm.__all__ if name != "cuda"]
    names += [f"rm.cuda.{name}" for name in rm.cuda.__all__]
    names += ["Node.grad", "Node.as_ndarray", "Model.save", "Handle.softmax_forward"]
    assert [name for name in names if f"`{name}`" not in text] == []
    assert "rm.relu(x)\n" in text
    assert "rm.leaky_relu(x, slope=0.01)\n" in text


def test_the_site_builds_without_warnings(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    layers = (tmp_path / "api" / "layers" / "index.html").read_text(encoding="utf-8")
    assert "over the last axis" in layers  # From the docstring of Dense.
