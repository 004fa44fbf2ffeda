"""Checks that many tests share."""

import numpy as np
import pytest

import renomlike as rm
from renomlike.cuda.lowering import fusion, launch


def assert_close(actual, expected, tol=1e-5):
    """Equal shapes, and values within ``tol`` of the largest expected one (or of 1). NaN fails."""
    actual, expected = np.asarray(rm.to_value(actual)), np.asarray(rm.to_value(expected))
    assert actual.shape == expected.shape
    scale = max(1.0, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * scale, equal_nan=False)


def record_launches(monkeypatch):
    """A list that gains the name of each generated kernel that is launched from now on."""
    names, read, write = [], fusion.Source.launch, launch.Launch.__call__

    def launched(source, file, name, *args, **kwargs):
        names.append(name)
        read(source, file, name, *args, **kwargs)

    monkeypatch.setattr(fusion.Source, "launch", launched)
    monkeypatch.setattr(
        launch.Launch, "__call__", lambda *args: names.append("evaluate") or write(*args)
    )
    return names


CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require_chat_model():
    """Not every mirror of the hub serves this one. The hub's own client is asked, not our code."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.snapshot_download(CHAT_MODEL, allow_patterns="config.json")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"the hub does not serve {CHAT_MODEL}")
