"""What all pretrained models have: settings, a head, and a way back to transformers' format."""

import functools
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from ..core import Node
from ..io import atomic, safetensors
from ..io.safetensors import Entry
from ..layers.dense import Dense
from ..layers.model import Model
from ..transforms.recompute import recompute
from .source import Config, Source, Stored, weights_of

HEAD_NAMES = ("lm_head.", "score.", "classifier.", "cls.", "qa_outputs.")
"""How the names of tensors outside the body begin."""


class Head(NamedTuple):
    """A task's head in transformers: its class's name after the family's, and its last layer."""

    architecture: str
    module: str = ""
    bias: bool = True


@dataclass(frozen=True)
class _Layout:
    """Where each weight goes in a checkpoint, and its shape, by its dotted name."""

    places: dict[str, tuple[Stored, tuple[int, ...]]]


def label_settings(labels: Sequence[str]) -> Config:
    """How ``config.json`` names the classes."""
    return {
        "id2label": {str(i): label for i, label in enumerate(labels)},
        "label2id": {label: i for i, label in enumerate(labels)},
    }


def write_json(path: Path, content: Config) -> None:
    with atomic.writing(path) as file:
        file.write(json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")


class Pretrained(Model):
    """A model that `from_pretrained` has made.

    Attributes:
        config: The contents of ``config.json``. Changing them does not change the model.
        task: Which head it has, such as ``"classification"``.
        head: The layer that gives the logits. It is None for ``"features"``, and where that layer
            is the table of tokens.
        recompute: Set it to run each block under `recompute`, which trades time for memory.
    """

    family: ClassVar[str]  # How its classes' names begin in transformers.
    prefix: ClassVar[str]  # What the names of the body's tensors begin with if there is a head.
    heads: ClassVar[dict[str, Head]]
    defaults: ClassVar[Config]
    renames: ClassVar[dict[str, str]] = {}  # From patterns of other spellings to ours.
    spare: ClassVar[str] = r"position_ids$"  # Tensors that some checkpoints have and nothing needs.

    head: Dense | None = None
    recompute = False

    def __init__(self, source: Source, task: str, new_head: bool) -> None:
        self.config, self.task = source.config, task
        self._build(source, source.untrained() if new_head else source)
        source.check_all_used("|".join([self.spare, *(f"^{name}" for name in HEAD_NAMES)]))
        weights = weights_of(self).items()
        self._layout = _Layout({name: (source.stored[id(w)], w.shape) for name, w in weights})
        self.set_models(inference=True)

    def _build(self, source: Source, for_head: Source) -> None:
        """Make the layers."""
        raise NotImplementedError

    def _through(self, blocks: Iterable[Model], x: Node, *context: object) -> Node:
        for block in blocks:
            x = recompute(block, x, *context) if self.recompute else block(x, *context)
        return x

    @classmethod
    def stored_name(cls, name: str) -> str:
        """A tensor's whole name in the checkpoint of a model with a head."""
        return name if name.startswith(HEAD_NAMES) else f"{cls.prefix}.{name}"

    def _classifier(self, source: Source, width: int) -> Dense | None:
        """The head of a task that has classes."""
        _, module, bias = self.heads[self.task]
        return source.dense(module, len(self.labels), width, bias) if module else None

    def _trained_with_adapters(self) -> list[Model]:
        """The layers that `add_lora` leaves to be trained whole."""
        return [self.head] if self.head is not None and self.heads[self.task].module else []

    def _modules(self) -> dict[int, dict[str, slice]]:
        """By the ``id`` of a layer with a matrix, the columns of each of transformers' in it."""
        layers = {".".join((*path[1:], "w")): layer for path, layer in self._walk()}
        return {
            id(layers[name]): stored.columns()
            for name, (stored, _) in self._layout.places.items()
            if name in layers
        }

    def _unused_tensors(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        """What transformers looks for beside these, though it computes nothing from it."""
        return {}

    @property
    def labels(self) -> list[str]:
        """The names of the classes. Assign your own, and `save_pretrained` keeps them."""
        if names := self.config.get("id2label"):
            return [names[key] for key in sorted(names, key=int)]
        return [f"LABEL_{i}" for i in range(self.config.get("num_labels", 2))]

    @labels.setter
    def labels(self, names: Iterable[object]) -> None:
        labels, count = [str(name) for name in names], len(self.labels)
        if not len(labels) == len(set(labels)) == count:
            raise ValueError(
                f"labels: the model has {count} classes, so give {count} different names, not "
                f"{labels}; for another number use from_pretrained(..., classes=)"
            )
        self.config = self.config | label_settings(labels)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that `from_pretrained` and transformers load.

        The weights keep their type. Each file is replaced only once the new one is whole.

        Raises:
            ValueError: A weight has no place in that format, such as a LoRA adapter's.
        """
        weights, places = weights_of(self), self._layout.places
        for name in sorted(weights.keys() | places.keys()):
            if name not in places:
                raise ValueError(
                    f"save_pretrained: transformers has no place for {name}; if it belongs to an "
                    "adapter call rm.merge_lora(model) first, and otherwise use model.save"
                )
            if name not in weights or weights[name].shape != places[name][1]:
                raise ValueError(
                    f"save_pretrained: {name} is gone, or no longer {places[name][1]}; for another "
                    "head use from_pretrained(..., classes=), and otherwise use model.save"
                )
        entries = {}
        for name, (stored, _) in places.items():
            for number, (theirs, shape) in enumerate(stored.tensors):
                key = theirs if self.task == "features" else self.stored_name(theirs)
                fetch = functools.partial(stored.tensor, number, weights[name])
                entries[key] = Entry(shape, weights[name].dtype, fetch)
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.write(
            folder / "model.safetensors", entries | self._unused_tensors(entries), {"format": "pt"}
        )
        dtype = next(iter(weights.values())).dtype.name
        architecture = self.family + self.heads[self.task].architecture
        changes = {"architectures": [architecture], "dtype": dtype, "torch_dtype": dtype}
        own_code = "auto_map"  # It was not run, and is not in this folder.
        config = {key: value for key, value in self.config.items() if key != own_code}
        write_json(folder / "config.json", config | changes)
