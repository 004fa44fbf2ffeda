"""ResNet-18, and its published weights."""

import os
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from ..core import Node
from ..io.pytorch import load_pytorch
from ..io.safetensors import load_safetensors
from ..layers.batch_norm import BatchNormalize
from ..layers.conv import Conv2d
from ..layers.dense import Dense
from ..layers.initializers import Constant, HeNormal
from ..layers.model import Model
from ..layers.parametrized import positive
from ..layers.sequential import Sequential
from ..ops.nn.activation import relu
from ..ops.nn.pooling.pool import global_average_pool, max_pool2d
from . import hub

_FILE = "model.safetensors"
_FEATURES = 512


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> Conv2d:
    sample = (inputs, size, size)
    return Conv2d(outputs, size, size // 2, stride, 1, sample, True, HeNormal())


def _norm(channels: int) -> BatchNormalize:
    return BatchNormalize((channels, 1, 1), momentum=0.1, mode="feature", initializer=Constant(1))


class _Block(Model):
    def __init__(self, inputs: int, outputs: int) -> None:
        stride = outputs // inputs
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), _norm(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), _norm(outputs)
        self.downsample = Sequential(
            [_conv(inputs, outputs, 1, stride), _norm(outputs)] if stride > 1 else []
        )

    def forward(self, x: ArrayLike) -> Node:
        h = relu(self.bn1(self.conv1(x)))
        return relu(self.bn2(self.conv2(h)) + self.downsample(x))


def _weights_file(source: str | os.PathLike[str]) -> Path:
    local = Path(source)
    if local.exists() or not isinstance(source, str):
        return local / _FILE if local.is_dir() else local
    way_out = f"fetch its {_FILE} elsewhere and pass that file's path"
    with hub.client("ResNet18.pretrained", source, way_out) as client:
        return Path(client.hf_hub_download(source, _FILE))


class ResNet18(Model):
    """The 18-layer residual network: images (N, 3, H, W) give logits (N, classes).

    Its layers are named as in torchvision and timm: ``conv1``, ``bn1``, ``layer1`` to ``layer4``,
    and ``fc``.

    Example:
        >>> rm.ResNet18(10)(np.zeros((2, 3, 32, 32))).shape
        (2, 10)
    """

    def __init__(self, classes: int = 1000) -> None:
        classes = positive(self, "classes", classes)
        self.conv1, self.bn1 = _conv(3, 64, 7, 2), _norm(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            Sequential([_Block(inputs, outputs), _Block(outputs, outputs)])
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, _FEATURES)]
        )
        self.fc = Dense(classes, (_FEATURES,))

    @classmethod
    def pretrained(
        cls, source: str | os.PathLike[str] = "timm/resnet18.a1_in1k", classes: int | None = None
    ) -> Self:
        """The network with trained weights, in inference mode.

        The default weights are for ImageNet. They expect RGB values from 0 to 1, less the mean
        (0.485, 0.456, 0.406), over the deviation (0.229, 0.224, 0.225).

        Args:
            source: A model's name on Hugging Face, from where it is downloaded once; or a
                safetensors file in PyTorch's layout, or a folder with a ``model.safetensors``.
            classes: Replace ``fc`` with an untrained layer of this size, for fine-tuning.

        Raises:
            ConnectionError: The weights are not cached and cannot be downloaded.
        """
        weights = load_safetensors(_weights_file(source))
        model = cls(weights["fc.bias"].size if "fc.bias" in weights else 1000)
        load_pytorch(model, weights)
        if classes is not None:
            model.fc = Dense(positive(model, "classes", classes), (_FEATURES,))
        model.set_models(inference=True)
        return model

    def features(self, x: ArrayLike) -> Node:
        """What ``fc`` is given: (N, 512)."""
        h = max_pool2d(relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        return global_average_pool(self.layer4(self.layer3(self.layer2(self.layer1(h)))))

    def forward(self, x: ArrayLike) -> Node:
        return self.fc(self.features(x))
