"""Rewrite the list in numpy.md from the dispatch table: ``python docs/list_numpy_functions.py``."""

import re
import textwrap
from pathlib import Path

import numpy as np

import renomlike  # noqa: F401  Importing it fills the table.
from renomlike.core.dispatch import DIFFERENTIABLE

PAGE = Path(__file__).with_name("numpy.md")


def listing() -> str:
    groups: dict[str, list[str]] = {
        "Ufuncs": [],
        "Functions": [],
        "`np.linalg`": [],
        "`np.fft`": [],
    }
    ufuncs, functions, linalg, fft = groups.values()
    for function in DIFFERENTIABLE:
        name = function.__name__
        if getattr(np, name, None) is function:
            (ufuncs if isinstance(function, np.ufunc) else functions).append(name)
        elif getattr(np.linalg, name, None) is function:
            linalg.append(name)
        elif getattr(np.fft, name, None) is function:
            fft.append(name)
    paragraphs = [
        f"**{title} ({len(names)}):** " + ", ".join(f"`{name}`" for name in sorted(names))
        for title, names in groups.items()
    ]
    return "\n\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs)


def current_page() -> str:
    between_marks = r"(?s)(?<=<!-- list -->\n).*(?=<!-- end of list -->)"
    return re.sub(between_marks, listing() + "\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
