"""The IDX files in which MNIST and Fashion-MNIST are published."""

import gzip
import io
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

Images = tuple[np.ndarray, np.ndarray]
_PIECE = 1 << 20


def _parse(file: io.BufferedIOBase, path: Path, ndim: int) -> np.ndarray:
    header = file.read(4 + 4 * ndim)
    if len(header) < 4 + 4 * ndim or header[:4] != bytes([0, 0, 8, ndim]):
        raise ValueError(f"read_mnist: {path} is not an IDX file of bytes with {ndim} dimensions")
    shape = struct.unpack(f">{ndim}I", header[4:])
    size, data = math.prod(shape), bytearray()
    # In pieces, so that neither the header nor the packed data alone decides how much is held.
    while len(data) <= size and (piece := file.read(_PIECE)):
        data += piece
    if len(data) != size or not size:
        held = "more" if len(data) > size else len(data)
        raise ValueError(
            f"read_mnist: {path} declares shape {shape} but holds {held} values; fetch it again"
        )
    return np.frombuffer(data, np.uint8).reshape(shape)


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    with open(path, "rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            return _parse(file, path, ndim)
        try:
            return _parse(gzip.GzipFile(fileobj=file), path, ndim)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"read_mnist: {path} is damaged ({error}); fetch it again") from None


def _find(folder: Path, split: str, kind: str, ndim: int) -> np.ndarray:
    names = [f"{split}-{kind}{mark}idx{ndim}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return _read_idx(folder / name, ndim)
    raise FileNotFoundError(
        f"read_mnist: {folder} has no {names[0]} or {names[1]}; give the folder that holds the "
        "four MNIST-format files"
    )


def read_mnist(folder: str | os.PathLike[str]) -> tuple[Images, Images]:
    """Read the four MNIST-format files of a folder, gzipped or not.

    Returns:
        ``(x, labels)`` for training, then for testing. x is float32 (N, 1, H, W), from 0 to 1.

    Example:
        >>> train, test = rm.read_mnist("/usr/share/datasets/fashion-mnist")  # doctest: +SKIP
    """
    path, splits = Path(folder).expanduser(), []
    for split in ("train", "t10k"):
        x, labels = _find(path, split, "images", 3), _find(path, split, "labels", 1)
        if len(x) != len(labels):
            raise ValueError(
                f"read_mnist: {path} has {len(x)} {split} images but {len(labels)} labels; the "
                "files must come from one data set"
            )
        splits.append((x[:, None] / np.float32(255), labels.astype(np.int64)))
    if splits[0][0].shape[2:] != splits[1][0].shape[2:]:
        raise ValueError(
            f"read_mnist: {path} has images of {splits[0][0].shape[2:]} and of "
            f"{splits[1][0].shape[2:]} pixels; the files must come from one data set"
        )
    return splits[0], splits[1]
