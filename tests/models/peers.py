"""Small random models of transformers', saved as a hub would hold them."""

import json

import numpy as np
import pytest

TEXT = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "max_position_embeddings": 40}
LLAMA = TEXT | {"num_key_value_heads": 2, "eos_token_id": None}
SIZES = {
    "GPT2": {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 40}
    | {"bos_token_id": None, "eos_token_id": None},
    "Llama": LLAMA,
    "Mistral": LLAMA,
    "Qwen2": LLAMA,
    "Bert": TEXT,
    "ViT": TEXT | {"image_size": 8, "patch_size": 4},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]},
}


def saved(folder, architecture, **settings):
    """The peer's model, with every weight and statistic random. It is also saved in the folder."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    family = next(name for name in SIZES if architecture.startswith(name))
    config = getattr(transformers, f"{family}Config")(**SIZES[family] | settings)
    torch.manual_seed(0)
    peer = getattr(transformers, architecture)(config).eval()
    with torch.no_grad():
        for name, tensor in peer.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn_like(tensor) * 0.2
                tensor += noise.abs() if name.endswith("running_var") else noise
    peer.save_pretrained(folder)
    return peer


def output(peer, x, mask=None, **more):
    """The peer's logits, or its last hidden states."""
    torch = pytest.importorskip("torch")
    more |= {} if mask is None else {"attention_mask": mask}
    with torch.no_grad():
        result = peer(torch.tensor(x), **{key: torch.tensor(value) for key, value in more.items()})
    if "start_logits" in result:
        return np.stack([result.start_logits, result.end_logits], -1)
    return result[0].float().numpy()


def inputs(architecture):
    if architecture.startswith(("ViT", "ResNet")):
        return np.random.randn(2, 3, 8, 8).astype(np.float32)
    return np.random.randint(3, 50, (2, 12))


def edit_json(path, *removed, **changes):
    content = {k: v for k, v in json.loads(path.read_text()).items() if k not in removed}
    path.write_text(json.dumps(content | changes))
