"""The right gradient, or a loud complaint: a warning by default, and an error under `strict`."""

from contextlib import AbstractContextManager

from ..base.warnings import GradientWarning, warn
from . import modes


class GradientError(GradientWarning, ValueError):
    """A `GradientWarning` under `strict`."""


def strict() -> AbstractContextManager[None]:
    """Refuse, in this thread, whatever would lose a gradient. Use it as a block or a decorator.

    Each `GradientWarning` is raised, as a ``ValueError``, and so are ``float``, ``item``,
    ``tolist`` and ``copy`` of a Node with history. The results of recorded ops hold NaN in their
    host memory, as they do on the GPU, so that a call which leaves the graph unseen gives NaN.

    Example:
        >>> with rm.strict():
        ...     y = rm.Variable([1.0]) * 2
        >>> np.asarray(y), y.as_ndarray()
        (array([nan], dtype=float32), array([2.], dtype=float32))
    """
    return modes.using(strict=True)


def complain(message: str) -> None:
    """Report a loss, and the way out. A text that never varies is shown once for each line."""
    if modes.current.strict:
        raise GradientError(message)
    warn(message, GradientWarning)


def refuse_if_strict(call: str, tracked: bool) -> None:
    """Guard a call that programs also use on purpose, to log a value or to leave the graph."""
    if tracked and modes.current.strict and modes.current.recording:
        raise GradientError(
            f"{call} would drop the history of a Node; keep it with NumPy's functions, np.stack, "
            "rm.index_set or np.copy, or leave on purpose with as_ndarray() or rm.constant(node)"
        )
