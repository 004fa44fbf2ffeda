"""Warnings that point at the user's own line."""

import contextlib
import copy
import os
import sys
import warnings
from types import FrameType

import numpy as np

from .packages import FOLDER

# Code that stands between a user's line and ours.
_PASSED_OVER = FOLDER, os.path.dirname(np.__file__) + os.sep, contextlib.__file__, copy.__file__


class GradientWarning(UserWarning):
    """Part of a gradient, or an update, is being lost. Inside `strict` it is raised instead.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=rm.GradientWarning):
        ...     node = rm.Node([rm.Variable(1.0) * 2])
    """


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside the library, and its depth, with the caller's as 1."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PASSED_OVER):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost line outside the library. Python shows a text once for each line."""
    warnings.warn(message, category, stacklevel=user_frame()[1])
