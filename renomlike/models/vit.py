"""The vision transformer."""

import numpy as np
from numpy.typing import ArrayLike

from ..core import Node
from ..layers.dropout import Dropout
from ..ops.operands import shape_of
from .bert import ENCODER_DEFAULTS, encoder_blocks
from .pretrained import Head, Pretrained
from .source import Source
from .transformer import Context


class ViT(Pretrained):
    """An encoder of an image's patches, after one learnt token whose state is classified.

    Attributes:
        pooler: For ``"features"``, the checkpoint's layer for the first token if it has one.
    """

    family, prefix = "ViT", "vit"
    heads = {
        "features": Head("Model"),
        "classification": Head("ForImageClassification", "classifier"),
    }
    defaults = ENCODER_DEFAULTS | {
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
    renames = {
        r"^layers\.": "encoder.layer.",
        r"\.q_proj\.": ".attention.query.",
        r"\.k_proj\.": ".attention.key.",
        r"\.v_proj\.": ".attention.value.",
        r"\.o_proj\.": ".output.dense.",
        r"\.mlp\.fc1\.": ".intermediate.dense.",
        r"\.mlp\.fc2\.": ".output.dense.",
    }
    spare = r"^pooler\.|mask_token$"

    def _build(self, source: Source, for_head: Source) -> None:
        config = source.config
        width, channels = config["hidden_size"], config["num_channels"]
        image, patch = (
            tuple(np.broadcast_to(config[key], 2).tolist()) for key in ("image_size", "patch_size")
        )
        self._image = channels, *image
        steps = 1 + (image[0] // patch[0]) * (image[1] // patch[1])
        name = "embeddings.patch_embeddings.projection"
        self.patches = source.conv(name, (width, channels, *patch), patch, padding=0, bias=True)
        self.params.first = source.variable("embeddings.cls_token", 1, 1, width)
        self.params.positions = source.variable("embeddings.position_embeddings", 1, steps, width)
        self.dropout = Dropout(config["hidden_dropout_prob"])
        norms = "layernorm_before", "layernorm_after"
        self.blocks = encoder_blocks(
            source, "attention.attention", norms, config["qkv_bias"], norm_last=False
        )
        self.norm = source.layer_norm("layernorm", width, config["layer_norm_eps"])
        if self.task == "features" and "pooler.dense.weight" in source.names:
            self.pooler = source.dense(
                "pooler.dense", config.get("pooler_output_size") or width, width
            )
        self.head = self._classifier(for_head, width)

    def forward(self, images: ArrayLike) -> Node:
        """The logits of images (N, C, H, W), or the last hidden states, (N, 1 + patches, width)."""
        shape = shape_of(images)
        if shape[1:] != self._image:
            raise ValueError(
                f"ViT: the images are {shape}, but it has learnt positions for a batch of "
                f"{self._image}; resize them, and put the channels first"
            )
        (_, steps, width), first = self.params.positions.shape, self.params.first
        patches = self.patches(images).transpose(0, 2, 3, 1).reshape(shape[0], steps - 1, width)
        x = np.concatenate([np.broadcast_to(first, (shape[0], 1, width)), patches], 1)
        x = self._through(self.blocks, self.dropout(x + self.params.positions), Context())
        return self.norm(x) if self.head is None else self.head(self.norm(x[:, 0]))
