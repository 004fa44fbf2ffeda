"""Settings that hold for the whole process.

Read a setting as an attribute (``rm.config.precision``); change it with `set` or `using`.

| Setting | Default | Meaning |
|---|---|---|
| `precision` | `np.float32` | The type values take as they enter the graph. `RENOM_PRECISION=64` at import selects `np.float64` |
| `tf32` | `None` | Tensor cores for float32: `None` for convolutions only, `True` for matrix products too, `False` for neither |
| `autotune` | `True` | Time the candidate GPU algorithms, and keep the results on disk |
| `deterministic` | `False` | Use only GPU algorithms that give the same bits on every run |
| `workspace_limit` | 1 GiB | Bytes of scratch memory that a cuDNN algorithm may ask for |
| `use_cudnn` | `True` | `False` runs the library's own GPU code in place of cuDNN |
| `fusion` | `True` | Leave GPU results pending, so that neighbouring ops share one kernel |
| `use_numba` | `True` | Use the compiled CPU loops when Numba is installed |
"""  # noqa: E501

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

__all__ = ["get", "precision", "set", "using"]

precision: Any = np.float64 if os.environ.get("RENOM_PRECISION") == "64" else np.float32
tf32: bool | None = None
autotune: bool = True
deterministic: bool = False
workspace_limit: int = 1 << 30
use_cudnn: bool = True
fusion: bool = True
use_numba: bool = True


def _float_type(name: str, value: object) -> Any:
    for choice in (np.float32, np.float64):
        if value is not None and np.dtype(choice) == value:
            return choice
    raise ValueError(
        f"config: {name} must be np.float32 or np.float64, not {value!r}; "
        "for 16 bits use rm.autocast"
    )


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"config: {name} must be True or False, not {value!r}")
    return bool(value)


def _byte_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"config: {name} must be a whole number of bytes from 0, not {value!r}")
    return int(value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "precision": _float_type,
    "tf32": lambda name, value: None if value is None else _flag(name, value),
    "autotune": _flag,
    "deterministic": _flag,
    "workspace_limit": _byte_count,
    "use_cudnn": _flag,
    "fusion": _flag,
    "use_numba": _flag,
}


def get() -> dict[str, Any]:
    """Return every setting by name.

    Example:
        >>> rm.config.get()["use_cudnn"]
        True
    """
    return {name: globals()[name] for name in _CHECKS}


def snapshot() -> tuple[Any, ...]:
    """The settings that GPU work depends on, as a cache key."""
    return precision, tf32, autotune, deterministic, workspace_limit, use_cudnn, fusion


def set(**settings: object) -> None:
    """Change settings until further notice. If one is refused, none is changed.

    Example:
        >>> rm.config.set(autotune=True)
    """
    for name in settings.keys() - _CHECKS.keys():
        raise TypeError(f"config: there is no setting {name!r}; choose from {', '.join(_CHECKS)}")
    globals().update({name: _CHECKS[name](name, value) for name, value in settings.items()})


@contextmanager
def using(**settings: object) -> Iterator[None]:
    """Change settings inside a ``with`` block.

    Example:
        >>> with rm.config.using(precision=np.float64):
        ...     rm.Node([1]).dtype
        dtype('float64')
    """
    before = get()
    set(**settings)
    try:
        yield
    finally:
        set(**{name: before[name] for name in settings})
