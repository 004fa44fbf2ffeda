"""ResNets of any depth, from transformers' checkpoints and timm's."""

import numpy as np
from numpy.typing import ArrayLike

from ..core import Node
from ..io.safetensors import Entry
from ..layers.model import Model
from ..layers.sequential import Sequential
from ..ops.nn.activation import relu
from ..ops.nn.pooling.pool import global_average_pool, max_pool2d
from ..ops.operands import shape_of
from .pretrained import Head, Pretrained
from .source import Config, Source
from .transformer import ACTIVATIONS, Activation

_TIMM = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet26": ("bottleneck", [2, 2, 2, 2]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}


def from_timm(config: Config) -> Config:
    """The settings of one of timm's plain ResNets in transformers' words; any other as it is."""
    name = config.get("architecture")
    if name not in _TIMM or config.get("model_args") or config.get("global_pool", "avg") != "avg":
        return config
    kind, depths = _TIMM[name]
    return {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification"],
        "layer_type": kind,
        "depths": depths,
        "hidden_sizes": [(64 if kind == "basic" else 256) << stage for stage in range(4)],
        "num_labels": config.get("num_classes", 1000),
    }


def _normed_conv(
    source: Source, name: str, inputs: int, outputs: int, size: int, stride: int
) -> Model:
    shape = outputs, inputs, size, size
    conv = source.conv(f"{name}.convolution", shape, stride, size // 2, bias=False)
    return Sequential([conv, source.batch_norm(f"{name}.normalization", outputs)])


class _Block(Model):
    def __init__(
        self,
        source: Source,
        name: str,
        inputs: int,
        outputs: int,
        stride: int,
        activation: Activation,
    ) -> None:
        narrow = outputs // 4
        early, late = (stride, 1) if source.config["downsample_in_bottleneck"] else (1, stride)
        plans = {
            "basic": [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)],
            "bottleneck": [
                (inputs, narrow, 1, early),
                (narrow, narrow, 3, late),
                (narrow, outputs, 1, 1),
            ],
        }
        self.layers = [
            _normed_conv(source, f"{name}.layer.{i}", *plan)
            for i, plan in enumerate(source.choose("layer_type", plans))
        ]
        self.shortcut, self.activation = None, activation
        if (inputs, stride) != (outputs, 1):
            self.shortcut = _normed_conv(source, f"{name}.shortcut", inputs, outputs, 1, stride)

    def forward(self, x: Node) -> Node:
        h = x
        for layer in self.layers[:-1]:
            h = relu(layer(h))
        return self.activation(
            self.layers[-1](h) + (x if self.shortcut is None else self.shortcut(x))
        )


class ResNet(Pretrained):
    """A residual network of basic or bottleneck blocks."""

    family, prefix = "ResNet", "resnet"
    heads = {
        "features": Head("Model"),
        "classification": Head("ForImageClassification", "classifier.1"),
    }
    defaults = {
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    renames = {  # From timm's names, which count from 1.
        r"^fc\.": "classifier.1.",
        r"^conv1\.": "embedder.embedder.convolution.",
        r"^bn1\.": "embedder.embedder.normalization.",
        r"\.downsample\.0\.": ".shortcut.convolution.",
        r"\.downsample\.1\.": ".shortcut.normalization.",
        **{rf"^layer{i + 1}\.": f"encoder.stages.{i}.layers." for i in range(4)},
        **{rf"\.conv{i + 1}\.": f".layer.{i}.convolution." for i in range(3)},
        **{rf"\.bn{i + 1}\.": f".layer.{i}.normalization." for i in range(3)},
    }
    spare = r"num_batches_tracked$"

    def _build(self, source: Source, for_head: Source) -> None:
        config = source.config
        width, self.activation = config["embedding_size"], source.choose("hidden_act", ACTIVATIONS)
        self._channels = config["num_channels"]
        self.stem = _normed_conv(source, "embedder.embedder", self._channels, width, 7, 2)
        self.stages: list[Model] = []
        for stage, (outputs, depth) in enumerate(
            zip(config["hidden_sizes"], config["depths"], strict=True)
        ):
            blocks, halves = [], stage > 0 or config["downsample_in_first_stage"]
            for i in range(depth):
                name, stride = f"encoder.stages.{stage}.layers.{i}", 2 if halves and i == 0 else 1
                blocks.append(_Block(source, name, width, outputs, stride, self.activation))
                width = outputs
            self.stages.append(Sequential(blocks))
        self.head = self._classifier(for_head, width)

    def _unused_tensors(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        norms = [key.removesuffix("running_var") for key in entries if key.endswith("running_var")]
        counter = Entry((), np.dtype(np.int64), lambda: np.array(0))
        return {f"{norm}num_batches_tracked": counter for norm in norms}

    def forward(self, images: ArrayLike) -> Node:
        """The logits of images (N, C, H, W), or the last stage's feature maps."""
        shape, channels = shape_of(images), self._channels
        if len(shape) != 4 or shape[1] != channels:
            raise ValueError(
                f"ResNet: the images are {shape} but must be a batch (N, {channels}, H, W); put "
                "the channels first, and for one image pass image[None]"
            )
        x = max_pool2d(self.activation(self.stem(images)), 3, stride=2, padding=1)
        x = self._through(self.stages, x)
        return x if self.head is None else self.head(global_average_pool(x))
