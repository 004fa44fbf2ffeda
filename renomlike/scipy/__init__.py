"""Differentiable versions of the SciPy functions that cannot be taught about Nodes.

They have SciPy's names and arguments, and give SciPy's own result if no argument is a Node. They
need the extra ``renomlike[scipy]``. Any other function in these modules is SciPy's, and refuses a
Node with history. Classes are imported from SciPy itself.

Example:
    >>> from renomlike.scipy import stats
    >>> mean = rm.Variable(0.0)
    >>> float(np.sum(stats.norm.logpdf([1.0, 2.0], mean)).grad().get(mean))
    3.0
"""

from ..core import modes

with modes.using(built_in=True):
    from . import integrate, linalg, signal, special, stats

__all__ = ["integrate", "linalg", "signal", "special", "stats"]
