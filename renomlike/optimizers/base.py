"""What all optimizers share: ReNom's hooks, and the update that calls them."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..base import trees
from ..base.types import Array
from ..core import Node
from ..core.grads import subtract
from ..cuda import runtime
from ..layers.model import undo
from . import device, host, real_parts

if TYPE_CHECKING:
    from .scaler import LossScaler

_known: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()


def engine() -> Any:
    return device if runtime.active else host


def guard(owner: object, structure: Callable[[Any], Any]) -> None:
    """Have a captured step recorded again when ``structure(owner)`` changes."""
    if runtime.local.watch is not None:
        runtime.local.watch.guard(owner, structure)


def without_plans(owner: object) -> dict[str, Any]:
    """The attributes to copy or pickle: all but the cached launches, which hold addresses."""
    return {name: value for name, value in vars(owner).items() if name != "_plans"}


def know(nodes: Iterable[Node]) -> None:
    """Note Nodes by whose ``id`` a user's optimizer may keep state."""
    _known.update({id(node): node for node in nodes})


def _tables(state: dict[str, Any]) -> list[dict[Any, Any]]:
    return [part for part in trees.parts(state) if isinstance(part, dict)]


class Optimizer:
    """Base class for optimizers. ``opt(grad, node)`` returns the step to subtract from ``node``.

    To write one, define ``_get_cpu(dy, node)`` and ``_get_gpu(dy, node)``, or override
    ``__call__``. There is no need to call ``super().__init__()``. A checkpoint saves the
    attributes that hold numbers and arrays, also in dicts keyed by ``id(node)``.

    Example:
        >>> class Sign(rm.Optimizer):
        ...     def _get_cpu(self, dy, node):
        ...         return 0.5 * np.sign(dy)
        >>> w = rm.Variable([1.0, -1.0])
        >>> rm.sum(w * w).grad().update(Sign())
        >>> w
        Variable([ 0.5, -0.5], dtype=float32)
    """

    _guarded_in_capture = ()  # Each replay reads the settings again.

    def __getstate__(self) -> dict[str, Any]:
        """State that is kept by ``id(node)`` takes the Nodes along, as copies have other ids."""
        state = without_plans(self)
        keys = {key for table in _tables(state) for key in table if type(key) is int}
        nodes = [(key, node) for key in keys if (node := _known.get(key)) is not None]
        return state | {"__nodes": nodes} if nodes else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        nodes = dict(state.get("__nodes", ()))  # They stay, so that their ids are not reused.
        know(nodes.values())
        for table in _tables(state):  # The old keys stay too: the model may not have been copied.
            table.update({id(nodes[key]): table[key] for key in nodes.keys() & table.keys()})

    def __call__(self, dy: Array, node: Node) -> Any:
        return self._get_gpu(dy, node) if runtime.active else self._get_cpu(dy, node)

    def _get_cpu(self, dy: Array, node: Node) -> Any:
        raise TypeError(f"{type(self).__name__} has no step for the CPU; define _get_cpu(dy, node)")

    def _get_gpu(self, dy: Array, node: Node) -> Any:
        raise TypeError(f"{type(self).__name__} has no step for the GPU; define _get_gpu(dy, node)")

    @functools.cached_property
    def _params(self) -> dict[Any, Any]:
        """Where subclasses written for ReNom keep their state."""
        return {}

    def reset(self) -> None:
        """Forget all state."""
        if isinstance(vars(self).get("_params"), dict):
            self._params = {}

    def _update(
        self, nodes: Sequence[Node], gradients: Sequence[Array], scaler: "LossScaler | None" = None
    ) -> None:
        """Update the nodes, given raw gradients. With a scaler, skip if any is not finite."""
        if scaler is None:
            undo.forget(nodes)
        if real_parts.any_complex(nodes):
            real_parts.update(nodes, gradients, functools.partial(self._update_real, scaler=scaler))
        else:
            self._update_real(nodes, gradients, scaler)

    def _update_real(
        self, nodes: Sequence[Node], gradients: Sequence[Array], scaler: "LossScaler | None"
    ) -> None:
        if runtime.local.watch is not None:
            raise ValueError(
                f"capture: {type(self).__name__} computes its steps in Python, which a CUDA graph "
                "cannot replay; use a built-in optimizer on Variables, or do not capture the step"
            )
        if scaler is None or scaler._adjust_on_host(self._norm(nodes, gradients)):
            know(nodes)
            pairs = zip(nodes, gradients, strict=True)
            steps = [self(node._as_gradient(gradient), node) for node, gradient in pairs]
            if any(step is None for step in steps):
                raise TypeError(f"update: {type(self).__name__} gave None; return the step")
            subtract(nodes, steps)

    def _norm(self, nodes: Sequence[Node], gradients: Sequence[Array]) -> float:
        norm = engine().norm(self, nodes, gradients, 2.0)
        return float(runtime.download(norm) if runtime.active else norm)
