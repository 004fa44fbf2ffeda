"""A published model of each family. They are downloaded, so RENOMLIKE_HUB=1 must ask for them."""

import os

import numpy as np
import pytest

import renomlike as rm

from ..helpers import CHAT_MODEL, require_chat_model
from .peers import output

pytestmark = pytest.mark.skipif(
    os.environ.get("RENOMLIKE_HUB") != "1", reason="needs RENOMLIKE_HUB=1"
)


def both(name):
    model = rm.from_pretrained(name)
    kind = getattr(pytest.importorskip("transformers"), model.config["architectures"][0])
    return model, kind.from_pretrained(name, dtype="float32")


@pytest.mark.parametrize("name", [CHAT_MODEL, "distilbert/distilgpt2"])
def test_language_models(name):
    if name == CHAT_MODEL:
        require_chat_model()
    (model, peer), torch = both(name), pytest.importorskip("torch")
    ids = np.array([[504, 3575, 282, 4649, 314]])
    assert abs(model(ids).as_ndarray() - output(peer, ids)).max() < 1e-3
    expected = peer.generate(torch.tensor(ids), max_new_tokens=12)
    assert model.generate(ids, max_new_tokens=12).tolist() == expected.tolist()


def test_bert():
    model, peer = both("cross-encoder/ms-marco-MiniLM-L6-v2")
    ids = np.array([[101, 7592, 2088, 102], [101, 7592, 102, 0]])
    assert abs(model(ids, ids > 0).as_ndarray() - output(peer, ids, ids > 0)).max() < 1e-3


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_models(name):
    (model, peer), x = both(name), np.random.randn(1, 3, 224, 224).astype(np.float32)
    assert abs(model(x).as_ndarray() - output(peer, x)).max() < 1e-3


def test_timms_resnet():
    x, name = np.random.randn(1, 3, 64, 64), "timm/resnet18.a1_in1k"
    expected = rm.ResNet18.pretrained(name)(x).as_ndarray()
    assert abs(rm.from_pretrained(name)(x).as_ndarray() - expected).max() < 1e-3
