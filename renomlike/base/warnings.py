"""Warnings that point at the user's own line."""

import contextlib
import os
import sys
import warnings
from types import FrameType

import numpy as np

# Code that stands between a user's line and ours.
_PASSED_OVER = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    contextlib.__file__,
)


class GradientWarning(UserWarning):
    """Part of a gradient, or an update, is being lost. Inside `strict` it is raised instead.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=rm.GradientWarning):
        ...     node = rm.Node([rm.Variable(1.0) * 2])
    """


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost line outside the library. Python shows a text once for each line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PASSED_OVER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
