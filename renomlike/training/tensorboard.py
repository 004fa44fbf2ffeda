"""Writing scores as the event files that TensorBoard reads.

A file is a series of records, each a length and an ``Event`` protocol buffer with their checksums.
"""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, SupportsFloat

import numpy as np

from ..layers.parametrized import positive
from .callbacks import Callback

if TYPE_CHECKING:
    from .trainer import Trainer

_VERSION, _SUMMARY, _SESSION = 3, 5, 7  # Fields of an Event.


def _checked(data: bytes) -> bytes:
    """The data and its CRC-32C, masked as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _record(step: int, field: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step)
    event += _field(field, content)
    return _checked(struct.pack("<Q", len(event))) + _checked(event)


def _scalar(name: str, value: SupportsFloat) -> bytes:
    with np.errstate(over="ignore"):
        number = np.array(float(value), "<f4").tobytes()
    return _field(1, _field(1, name.encode()) + b"\x15" + number)


class TensorBoard(Callback):
    """Logs a run for ``tensorboard --logdir FOLDER``. Writing needs no other package.

    After each epoch it writes the `History`'s scores and ``epoch``, and every so many steps
    ``batch_loss`` and ``lr``, all against ``trainer.steps``. Rank 0 alone writes. When a run is
    resumed, TensorBoard drops what had been logged after its checkpoint.

    Args:
        folder: One run's folder. It is made if need be.
        every: The steps between two logs of a batch, each of which waits for the GPU.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rm.TensorBoard(folder).add({"reward": 1.5}, step=10)
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 50) -> None:
        self._folder, self._every = Path(folder).expanduser(), positive(self, "every", every)
        self._file: Path | None = None
        self._silent = False

    def add(self, scores: Mapping[str, SupportsFloat], step: int) -> None:
        """Write numbers by name, from a handler or from a loop of your own."""
        step = positive(self, "step", step, 0)
        if self._silent:
            return
        data = _record(step, _SUMMARY, b"".join(_scalar(*score) for score in scores.items()))
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Files are read in the order of their names. A session's start voids later steps.
            self._file = self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            start = _record(0, _VERSION, b"brain.Event:2") + _record(step, _SESSION, b"\x08\x01")
            data = start + data
        with open(self._file, "ab") as file:
            file.write(data)

    def on_start(self, trainer: "Trainer") -> None:
        self._file, self._silent = None, trainer._rank != 0
        self._folder.mkdir(parents=True, exist_ok=True)

    def on_updated(self, trainer: "Trainer") -> None:
        if trainer.steps % self._every == 0 and not self._silent:
            rate = {"lr": trainer.optimizer.lr} if hasattr(trainer.optimizer, "lr") else {}
            self.add({"batch_loss": trainer.losses[0].as_ndarray().item(), **rate}, trainer.steps)

    def on_end_epoch(self, trainer: "Trainer") -> None:
        self.add({"epoch": trainer.epoch + 1, **trainer.history.last()}, trainer.steps)
