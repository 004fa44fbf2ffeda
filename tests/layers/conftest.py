import pytest

from .nets import Net, X


@pytest.fixture
def net(device):
    model = Net()
    model(X)
    return model
