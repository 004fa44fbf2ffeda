"""The global generators that loaders draw from: NumPy's, Python's and, if loaded, PyTorch's."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

State = dict[str, Any]


def _of_pytorch(loader: object) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return {}
    holders = {"loader": loader, "sampler": getattr(loader, "sampler", None)}
    own = {name: getattr(holder, "generator", None) for name, holder in holders.items()}
    found = {name: each for name, each in own.items() if isinstance(each, torch.Generator)}
    return found | {"torch": torch.default_generator}


def state(loader: object = None) -> State:
    """Where the generators are, with any that a ``DataLoader`` was given. It can be saved."""
    version, words, gauss = random.getstate()
    return {
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words, np.uint32), gauss),
        **{name: each.get_state().numpy() for name, each in _of_pytorch(loader).items()},
    }


def restore(saved: State, loader: object = None) -> None:
    np.random.set_state(saved.get("numpy", saved))  # Older checkpoints hold NumPy's alone.
    if "python" in saved:
        version, words, gauss = saved["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
    for name, generator in _of_pytorch(loader).items():
        if name in saved:
            generator.set_state(sys.modules["torch"].tensor(saved[name]))


@contextlib.contextmanager
def aside(start: State | None = None, loader: object = None) -> Iterator[None]:
    """Draw from ``start``, or from here, and afterwards go on as if nothing had been drawn."""
    own = state(loader)
    try:
        if start is not None:
            restore(start, loader)
        yield
    finally:
        restore(own, loader)


def seed(*entropy: int) -> None:
    numpy_seed, python_seed, torch_seed = np.random.SeedSequence(entropy).generate_state(3).tolist()
    np.random.seed(numpy_seed)
    random.seed(python_seed)
    for generator in _of_pytorch(None).values():
        generator.manual_seed(torch_seed)
