"""From a name or a folder to a model."""

import json
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from .. import config as settings
from ..base.checks import is_count
from ..base.dtypes import is_float
from ..base.layout import Shape
from ..base.warnings import warn
from ..io.hdf5 import BadFile
from ..io.safetensors import Tensors
from ..layers.model.loading import reporting
from ..layers.model.weights import float_type
from . import hub
from .bert import Bert
from .decoder import Decoder
from .gpt2 import GPT2
from .llama import Llama, Mistral, Qwen2
from .pretrained import HEAD_NAMES, Pretrained, label_settings
from .residual import ResNet, from_timm
from .source import Config, Source, unsupported
from .vit import ViT

FAMILIES: dict[str, type[Pretrained]] = {
    family.family.lower(): family for family in (GPT2, Llama, Mistral, Qwen2, Bert, ViT, ResNet)
}
_OTHER_NAMES = {
    "BertForPreTraining": "BertForMaskedLM",
    "GPT2DoubleHeadsModel": "GPT2LMHeadModel",
    "LLaMAForCausalLM": "LlamaForCausalLM",
}
_WITH_CLASSES = "classification", "token-classification", "question-answering"
_MAY_BE_OFF = "num_key_value_heads", "sliding_window", "max_window_layers"
_PAIRS = "image_size", "patch_size"
_NAME = "from_pretrained"
_GENERATION, _INDEX = "generation_config.json", "model.safetensors.index.json"


def _folder(source: str | os.PathLike[str], revision: str | None, *files: str) -> Path:
    """A local folder as it is, or the one into which these files of a hub's model are fetched."""
    if (local := Path(source).expanduser()).is_dir():
        return local
    if local.exists():
        raise ValueError(f"{_NAME}: {source} is a file; pass the folder that holds config.json")
    if not isinstance(source, str) or os.path.isabs(source) or source.startswith((".", "~")):
        raise FileNotFoundError(f"{_NAME}: there is no folder {source}")
    return hub.snapshot(_NAME, source, files, revision)


def _read_json(path: Path) -> Config:
    with reporting(_NAME, path.parent):
        try:
            content = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise BadFile(f"{path.name} is missing or damaged ({error})") from None
        if not isinstance(content, dict):
            raise BadFile(f"{path.name} does not hold settings by name")
    return content


def _family(config: Config) -> type[Pretrained]:
    kind = config.get("model_type", config.get("architecture"))
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ValueError(
            f"{_NAME}: the architecture {kind!r} is not implemented; the choices of model_type are "
            f"{', '.join(FAMILIES)}. For another, write a Model and use rm.load_pytorch"
        )
    for setting in "quantization_config", "pruned_heads", "add_cross_attention", "per_layer_config":
        if config.get(setting):
            raise unsupported(setting, config[setting])
    if config.get("auto_map"):
        warn(
            f"{_NAME}: config.json names code of the model's own in auto_map, which is never run; "
            f"the weights are loaded into the usual {kind}",
            UserWarning,
        )
    for setting, usual in FAMILIES[kind].defaults.items():
        value = config.get(setting, usual)
        if type(usual) is int and setting not in _MAY_BE_OFF:
            sizes = value if isinstance(value, list) and setting in _PAIRS else [value]
            if not all(map(is_count, sizes)):
                raise unsupported(setting, value, "it must be a whole number from 1")
    return FAMILIES[kind]


def _task(family: type[Pretrained], config: Config, task: str | None, classes: int | None) -> str:
    """The task that was asked for, or else the checkpoint's own."""
    if task is None:
        given = (config.get("architectures") or [f"{family.family}Model"])[0]
        tasks = {family.family + head.architecture: each for each, head in family.heads.items()}
        task = tasks.get(_OTHER_NAMES.get(given, given))
        if classes is not None and task not in _WITH_CLASSES:
            task = "classification"
        if task is None:
            raise ValueError(
                f"{_NAME}: the architecture {given!r} is not implemented; the choices are "
                f'{", ".join(tasks)}. task="features" loads a model without its head'
            )
    if task not in family.heads:
        raise ValueError(
            f"{_NAME}: {family.family} has no task {task!r}; use one of {[*family.heads]}"
        )
    if classes is not None and not (is_count(classes) and task in _WITH_CLASSES):
        raise ValueError(
            f"{_NAME}: got classes={classes!r} and the task {task!r}; give a whole number from 1, "
            f"and one of {_WITH_CLASSES}"
        )
    if task == "question-answering" and classes not in (None, 2):
        raise ValueError(
            f"{_NAME}: an answer has a start and an end; give classes=2, not {classes}"
        )
    return task


def _source(family: type[Pretrained], config: Config, tensors: Tensors, dtype: np.dtype) -> Source:
    """The checkpoint's tensors under the names that the family uses."""
    keys = {}
    for key in tensors:
        name = key.removeprefix(f"{family.prefix}.")
        for pattern, spelling in family.renames.items():
            name = re.sub(pattern, spelling, name)
        keys[name] = key

    def read(name: str, shape: Shape) -> np.ndarray:
        if name not in keys:
            advice = '; for a new head pass classes=, and for none task="features"'
            advice = advice if name.startswith(HEAD_NAMES) else ""
            raise BadFile(f"it lacks the weight {family.stored_name(name)}{advice}")
        key = keys[name]
        if tensors.shapes[key] != shape:
            raise BadFile(f"{key} is {tensors.shapes[key]}, but config.json makes it {shape}")
        if not is_float((tensor := tensors[key]).dtype):
            raise BadFile(f"{key} holds {tensor.dtype}, and quantized weights are not implemented")
        return tensor

    return Source(family.defaults | config, list(keys), read, dtype)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    dtype: DTypeLike | None = None,
    *,
    task: str | None = None,
    classes: int | None = None,
    revision: str | None = None,
) -> Pretrained:
    """A model in transformers' format, in inference mode.

    It reads GPT-2, Llama, Mistral, Qwen2, BERT, ViT and ResNet from ``config.json`` and safetensors
    files. Nothing is unpickled, and no code of the model's is run.

    Args:
        name_or_folder: A name on Hugging Face, from where it is downloaded once, or a folder.
        dtype: That of the weights, such as ``"bfloat16"``, or ``"auto"`` for the one that
            ``config.json`` names. By default ``precision``.
        task: The head, in place of the checkpoint's own: ``"text-generation"``, ``"fill-mask"``,
            ``"classification"``, ``"token-classification"``, ``"question-answering"``, or
            ``"features"`` for none.
        classes: Give it an untrained head for this many classes.
        revision: A branch, tag or commit on Hugging Face.

    Raises:
        ValueError: The architecture or a setting is not implemented, or a weight is missing,
            misshapen or left over.
        ConnectionError: The model is not cached and cannot be downloaded.

    Example:
        >>> model = rm.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> model.generate([504, 3575, 282, 4649, 314], max_new_tokens=1)  # doctest: +SKIP
        array([ 504, 3575,  282, 4649,  314, 7042])
    """
    # The settings come first, so that a model which is refused is not downloaded.
    folder = _folder(name_or_folder, revision, "config.json", _GENERATION, _INDEX)
    config = from_timm(_read_json(folder / "config.json"))
    family = _family(config)
    if isinstance(dtype, str) and dtype == "auto":
        dtype = config.get("dtype") or config.get("torch_dtype")
    kind = float_type(_NAME, settings.precision if dtype is None else dtype)
    task = _task(family, config, task, classes)
    if classes is not None:
        stale = "num_labels", "_num_labels", "problem_type"
        config = {key: value for key, value in config.items() if key not in stale}
        config |= label_settings([f"LABEL_{i}" for i in range(classes)])
    shards = _read_json(folder / _INDEX).get("weight_map") if (folder / _INDEX).exists() else None
    files = set(map(str, shards.values())) if isinstance(shards, dict) else {"model.safetensors"}
    folder = _folder(name_or_folder, revision, "config.json", _GENERATION, _INDEX, *files)
    with reporting(_NAME, name_or_folder):
        source = _source(family, config, Tensors(folder), kind)
        model = family(source, task, new_head=classes is not None)
    if isinstance(model, Decoder) and (file := folder / _GENERATION).exists():
        model.generation_config = _read_json(file)
    return model
