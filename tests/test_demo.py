import gzip
import re
import struct

import numpy as np
import pytest

import renomlike as rm
from renomlike import demo

BOMB = gzip.compress(bytes(4 << 20))


def write_idx(path, array):
    data = (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


@pytest.fixture
def folder(tmp_path):
    """Dark and light squares; the training files are gzipped and the test files are not."""
    for split, end in (("train", ".gz"), ("t10k", "")):
        labels = np.arange(64, dtype=np.uint8) % 2
        images = np.random.randint(0, 50, (64, 6, 6), np.uint8) + 200 * labels[:, None, None]
        write_idx(tmp_path / f"{split}-images-idx3-ubyte{end}", images)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte{end}", labels)
    return tmp_path


def final_accuracy(capsys, device):
    last = capsys.readouterr().out.splitlines()[-1]
    assert f"on the {device.upper()}" in last
    return float(re.search(r"([\d.]+)%", last)[1])


def test_digits_reach_98_percent(device, capsys):
    demo.main(["--cpu"] if device == "cpu" else [])
    assert final_accuracy(capsys, device) >= 98


def test_idx_files(folder, capsys):
    demo.main(["--cpu", "--data", str(folder), "--batch-size", "16"])
    assert final_accuracy(capsys, "cpu") == 100


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("train-images-idx3-ubyte.gz", lambda data: data[:-9], "damaged"),
        # It is refused for its size before the damage at its end is reached.
        ("train-images-idx3-ubyte.gz", lambda data: data + BOMB[:-9], "holds more"),
        ("t10k-images-idx3-ubyte", lambda data: data[:4] + b"\xff" * 99, "holds 87"),
        ("t10k-images-idx3-ubyte", lambda data: data[:-1], "declares shape"),
        ("t10k-images-idx3-ubyte", lambda data: b"<html>" + data, "not an IDX file"),
        ("t10k-labels-idx1-ubyte", lambda data: data[:7] + b"\x01\x00", "64 t10k images but 1"),
    ],
)
def test_damaged_files(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        rm.read_mnist(folder)


def test_a_wrong_folder_is_a_message_and_not_a_traceback(tmp_path):
    with pytest.raises(SystemExit, match="has no train-images-idx3-ubyte"):
        demo.main(["--data", str(tmp_path)])
