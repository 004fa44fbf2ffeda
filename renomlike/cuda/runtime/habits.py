"""Whether a shape will come up often enough to be worth a plan that cuDNN compiles for it alone.

Compiling takes as long as hundreds of calls. So a problem's first shape, which for most programs
is the only one, gets its plan at once. Later shapes run on kernels that take any size, until they
have come up in three training steps in a row, or have lost as much time as compiling would take.
"""

from collections.abc import Hashable

from ... import config
from .. import runtime

_STEPS = 3
_SECONDS_TO_COMPILE = 0.2
_MOST_SHAPES = 4096


@runtime.per_device
def _problems() -> dict[Hashable, dict[Hashable, tuple[int, int, float]]]:
    """For each shape: the first and the last step of its latest run, and the seconds lost."""
    return {}


def is_worth_compiling(problem: Hashable, shape: Hashable, loss: float) -> bool:
    """Note a call that would take about ``loss`` more seconds without a plan of its own."""
    shapes, now = _problems().get(problem), runtime.backward_passes
    if shapes is None or config.deterministic or runtime.local.watch is not None:
        _problems().setdefault(problem, {})
        return True
    if len(shapes) > _MOST_SHAPES:
        shapes.clear()
    first, last, lost = shapes.get(shape, (now, now, 0.0))
    first = first if now - last <= 1 else now
    shapes[shape] = first, now, lost + loss
    return now - first + 1 >= _STEPS or lost >= _SECONDS_TO_COMPILE
