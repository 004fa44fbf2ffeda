import pytest

from .networks import network, trained


@pytest.fixture
def path(tmp_path):
    trained(network()).save(tmp_path / "model.h5")
    return tmp_path / "model.h5"


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.numpy")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch
