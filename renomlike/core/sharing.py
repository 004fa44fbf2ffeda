"""Nodes that share memory with other libraries."""

from typing import Any

from ..base.types import Array
from ..cuda import runtime, sharing
from ..cuda.lowering import fusion
from .dispatch import to_value, would_lose_gradient
from .storage import Storage


class Shared(sharing.SharedValue, Storage):
    """DLPack and the CUDA array interface. ``ndarray``'s own would lend the NaN placeholder."""

    def _shares_device_memory(self) -> bool:
        return self._device is not None and (runtime.active or self._host is None)

    def _to_share(self, error: type[Exception]) -> Array:
        if would_lose_gradient(self):
            raise error(
                f"sharing a {type(self).__name__} {self.shape} that has history would lose its "
                "gradient; share it inside `with rm.no_grad()` to leave the graph on purpose"
            )
        return (
            fusion.force(self._device_value()) if self._shares_device_memory() else to_value(self)
        )

    def __dlpack_device__(self) -> Any:
        if self._shares_device_memory():
            return fusion.force(self._device_value()).__dlpack_device__()
        return sharing.HOST

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._shares_device_memory():
            raise AttributeError("this Node's values are on the host; call to_gpu() first")
        return super().__cuda_array_interface__
