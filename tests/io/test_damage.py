"""Damage to a file, interruptions and diverged weights do not spoil a run unannounced."""

import os
import signal
import sys

import numpy as np
import pytest

import renomlike as rm
from renomlike.io import hdf5

from .networks import network, snapshot, trained


def test_zeroed_or_flipped_bytes_are_refused_or_harmless(tmp_path):
    model, opt, path = (
        rm.Sequential([rm.Dense(1500), rm.BatchNormalize()]),
        rm.Adam(),
        tmp_path / "f",
    )
    with model.train():
        rm.sum(model(np.random.randn(4, 3)) ** 3).grad().update(opt)
    rm.save_checkpoint(path, model, opt, note="kept")
    whole, top = path.read_bytes(), ("values", "types", "checkpoint")
    expected, refusals = hdf5.read(path, top), 0
    for start in range(0, len(whole), 4096):
        flipped = min(start + np.random.randint(4096), len(whole) - 1)
        for place, content in (start, bytes(4096)), (flipped, bytes([whole[flipped] ^ 4])):
            path.write_bytes(whole[:place] + content + whole[place + len(content) :])
            try:
                np.testing.assert_equal(hdf5.read(path, top), expected)
            except hdf5.BadFile:
                refusals += 1
    assert refusals > len(whole) // 4096


def test_a_weight_that_was_zeroed_with_its_checksum_is_refused(tmp_path):
    model, path = rm.Dense(8, (4,)), tmp_path / "f"
    model.save(path)
    whole, weight = path.read_bytes(), model.params.w.tobytes()
    start, length = whole.index(weight), len(weight) + 4
    path.write_bytes(whole[:start] + bytes(length) + whole[start + length :])
    with pytest.raises(ValueError, match="root/w does not match its checksum"):
        rm.Dense(8).load(path)


def interrupted(action, call):
    """Send Ctrl-C as ``action`` makes this Python call of its own. Returns how many it made."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"
        if event == "call" and calls == call:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("save", [rm.Model.save, lambda m, path: rm.save_checkpoint(path, m)])
def test_ctrl_c_anywhere_in_a_save_is_raised_and_leaves_a_whole_file(ctrl_c, tmp_path, save):
    old, new, loaded, path = trained(network()), trained(network()), network(), tmp_path / "f"
    save(old, path)
    total = interrupted(lambda: save(old, path), 0)
    for call in np.linspace(1, 0.95 * total, 25).astype(int):
        with pytest.raises(KeyboardInterrupt):
            interrupted(lambda: save(new, path), call)
        loaded.load(path)
        assert snapshot(loaded) in (snapshot(old), snapshot(new))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("save", [rm.Model.save, lambda m, path: rm.save_checkpoint(path, m)])
def test_diverged_weights_do_not_replace_good_ones_unannounced(device, tmp_path, save, bad):
    model, loaded, path = trained(network()), network(), tmp_path / "f"
    save(model, path)
    good = snapshot(model)
    model[3].params.b.copy_from([[0, bad]])
    for _ in range(2):
        with pytest.warns(UserWarning, match="NaN or infinity") as caught:
            save(model, path)
    assert caught[0].filename == __file__ and sorted(os.listdir(tmp_path)) == ["f", "f.finite"]
    loaded.load(tmp_path / "f.finite")
    assert snapshot(loaded) == good
