"""Each tutorial runs from top to bottom without a warning, and is committed with its outputs."""

import json
import os
import re
from pathlib import Path

import pytest

from .helpers import CHAT_MODEL, require_chat_model

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "tutorials"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
MOST_BYTES = 250_000
MOST_LINES = 40
USES_HUB = os.environ.get("RENOMLIKE_HUB") == "1"
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells_of(notebook, kind):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def assert_tidy(notebook):
    """No errors, nothing on stderr, where warnings go, and no walls of text."""
    for cell in cells_of(notebook, "code"):
        for output in cell["outputs"]:
            assert output["output_type"] != "error", output
            assert output.get("name") != "stderr", output["text"]
        printed = "".join("".join(output.get("text", "")) for output in cell["outputs"])
        assert printed.count("\n") <= MOST_LINES, cell["source"]


def test_the_index_lists_them_all():
    listed = re.findall(r"\]\((\S+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed == [path.name for path in NOTEBOOKS]
    assert [name[:2] for name in listed] == [f"{number:02}" for number in range(1, len(listed) + 1)]


@every_notebook
def test_is_committed_small_and_with_outputs(path):
    text = path.read_text(encoding="utf-8")
    notebook = json.loads(text)
    code = cells_of(notebook, "code")
    assert path.stat().st_size <= MOST_BYTES
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert '"image/png"' in text
    assert_tidy(notebook)
    for cell in cells_of(notebook, "markdown"):
        for target in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb))", "".join(cell["source"])):
            assert (FOLDER / target).exists(), target


@every_notebook
def test_runs(path, device, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    pytest.importorskip("ipykernel")
    if CHAT_MODEL in path.read_text(encoding="utf-8"):
        if not USES_HUB:
            pytest.skip("needs RENOMLIKE_HUB=1")
        require_chat_model()
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    environment.pop("MPLBACKEND", None)
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    notebook = nbformat.read(path, as_version=4)
    check = f"import renomlike; assert renomlike.has_cuda() == {device == 'gpu'}"
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    place = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=600, resources=place).execute(env=environment)
    assert_tidy(notebook)
