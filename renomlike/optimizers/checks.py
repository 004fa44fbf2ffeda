"""The range of each numeric setting."""

import math
from collections.abc import Callable, ValuesView

_Range = tuple[str, Callable[[float], bool]]
_FROM_ZERO: _Range = "a finite number from 0", lambda x: 0 <= x < math.inf
_FRACTION: _Range = "at least 0 and below 1", lambda x: 0 <= x < 1
_UNIT: _Range = "from 0 to 1", lambda x: 0 <= x <= 1
_POSITIVE: _Range = "a number above 0", lambda x: x > 0
_ANY: _Range = "a number", lambda x: not math.isnan(x)
_RANGES: dict[str, _Range] = {
    **dict.fromkeys(("g", "b", "beta1", "beta2"), _FRACTION),
    **dict.fromkeys(("dr", "final", "decay"), _UNIT),
    **dict.fromkeys(("clip_norm", "clip_value", "threshold", "norm"), _POSITIVE),
    **dict.fromkeys(("minimum", "maximum"), _ANY),
    "initial_scale": ("from 2**-24 to 2**60", lambda x: 2.0**-24 <= x <= 2.0**60),
    "growth": ("a finite number from 1", lambda x: 1 <= x < math.inf),
    "backoff": ("above 0 and at most 1", lambda x: 0 < x <= 1),
}


def number(owner: object, name: str, value: object) -> float:
    """The setting as a float. A clipping limit of None is infinity."""
    if value is None and name.startswith("clip_"):
        return math.inf
    wanted, allows = _RANGES.get(name, _FROM_ZERO)
    try:
        result = float(None if isinstance(value, str | bytes) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        hint = "; pass a schedule as schedule=" if callable(value) and name == "lr" else ""
        shown = repr(value)
        if name == "lr" and (
            isinstance(value, dict | list | ValuesView) or hasattr(value, "params")
        ):
            shown = f"a {type(value).__name__}"
            hint = "; an optimizer takes no parameters: loss.grad().update(opt) finds them"
        raise TypeError(
            f"{type(owner).__name__}: {name} must be {wanted}, not {shown}{hint}"
        ) from None
    if not allows(result):
        raise ValueError(f"{type(owner).__name__}: {name} must be {wanted}, not {value!r}")
    return result
