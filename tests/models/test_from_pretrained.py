"""Loading and saving, against transformers on small random models."""

import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .peers import edit_json, inputs, output, saved

safetensors = pytest.importorskip("safetensors.numpy")

PADDED = np.arange(12) < [[12], [7]]
SHORT = {"original_max_position_embeddings": 8}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 50.0, "factor": 5.0} | settings}


MODELS = [
    ("GPT2LMHeadModel", {}),
    ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": 20, "scale_attn_weights": False}),
    ("GPT2Model", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "quick_gelu"}),
    ("GPT2ForSequenceClassification", {"pad_token_id": 0, "num_labels": 3}),
    ("GPT2ForTokenClassification", {"layer_norm_epsilon": 0.1, "activation_function": "relu2"}),
    ("LlamaForCausalLM", {"tie_word_embeddings": True, "head_dim": 12, "rms_norm_eps": 0.1}),
    ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    ("LlamaForSequenceClassification", {"pad_token_id": 0} | rope("linear")),
    ("LlamaModel", rope("llama3", low_freq_factor=0.2, high_freq_factor=1.0, **SHORT)),
    ("LlamaModel", rope("dynamic") | {"max_position_embeddings": 8}),
    ("LlamaModel", rope("yarn", **SHORT)),
    ("LlamaModel", rope("yarn", mscale=2.0, mscale_all_dim=0.5, beta_slow=0.2, **SHORT)),
    ("LlamaModel", rope("longrope", short_factor=[1] * 4, long_factor=[1, 2, 3, 4], **SHORT)),
    ("MistralForCausalLM", {"sliding_window": 4}),
    ("Qwen2ForCausalLM", {"sliding_window": 4, "max_window_layers": 0}),
    ("Qwen2Model", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    ("BertModel", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
    ("BertForMaskedLM", {}),
    ("BertForMaskedLM", {"tie_word_embeddings": False}),
    ("BertForSequenceClassification", {"num_labels": 3}),
    ("BertForTokenClassification", {}),
    ("BertForQuestionAnswering", {}),
    ("ViTModel", {"qkv_bias": False, "patch_size": (2, 4)}),
    ("ViTForImageClassification", {"num_labels": 3}),
    ("ResNetModel", {"layer_type": "basic", "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", {}),
    ("ResNetForImageClassification", {"downsample_in_bottleneck": True, "hidden_act": "silu"}),
]


@pytest.mark.parametrize(("architecture", "settings"), MODELS)
def test_it_gives_what_transformers_gives(device, tmp_path, architecture, settings):
    peer, x = saved(tmp_path, architecture, **settings), inputs(architecture)
    model = rm.from_pretrained(tmp_path)
    assert_close(model(x), output(peer, x), 1e-4)
    for mask in (PADDED, PADDED[:, ::-1].copy()) if x.ndim == 2 else ():
        ours, theirs = model(x * mask, mask=1 * mask).as_ndarray(), output(peer, x * mask, mask)
        real = mask if ours.ndim == 3 else ...
        assert_close(ours[real], theirs[real], 1e-4)


@pytest.mark.parametrize(("architecture", "settings"), MODELS)
def test_transformers_loads_what_was_saved(tmp_path, architecture, settings):
    peer, x = saved(tmp_path / "old", architecture, **settings), inputs(architecture)
    rm.from_pretrained(tmp_path / "old").save_pretrained(tmp_path / "new")
    again, report = type(peer).from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_close(output(again, x), output(peer, x))


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("BertForMaskedLM", None),
        ("BertModel", "token-classification"),
        ("LlamaForCausalLM", None),
        ("ViTForImageClassification", None),
        ("ResNetForImageClassification", None),
    ],
)
def test_a_new_head_trains_and_loads_in_transformers(device, tmp_path, architecture, task):
    saved(tmp_path, architecture, pad_token_id=0)
    model, x = rm.from_pretrained(tmp_path, task=task, classes=5), inputs(architecture)
    before = {name: w.as_ndarray() for name, w in model.parameters().items()}
    model.set_models(inference=False)
    with model.train():
        loss = rm.sum((model(x) - 1) ** 2)
    loss.grad().update(rm.Adam(1e-3))
    assert [n for n, w in model.parameters().items() if np.all(w.as_ndarray() == before[n])] == []
    model.set_models(inference=True)
    model.save_pretrained(tmp_path)
    name = rm.from_pretrained(tmp_path).config["architectures"][0]
    peer = getattr(pytest.importorskip("transformers"), name).from_pretrained(tmp_path)
    assert model(x).shape[-1] == len(model.labels) == 5
    assert_close(model(x), output(peer, x), 1e-4)


def test_a_new_head_for_answers(tmp_path):
    saved(tmp_path, "BertForMaskedLM")
    model, x = rm.from_pretrained(tmp_path, task="question-answering", classes=2), inputs("Bert")
    model.save_pretrained(tmp_path)
    peer = pytest.importorskip("transformers").BertForQuestionAnswering.from_pretrained(tmp_path)
    assert_close(model(x), output(peer, x), 1e-4)
    with pytest.raises(ValueError, match="classes=2, not 3"):
        rm.from_pretrained(tmp_path, task="question-answering", classes=3)


def test_token_types_tell_two_texts_apart(tmp_path):
    peer, x, types = saved(tmp_path, "BertModel"), inputs("Bert"), 1 * PADDED
    ours = rm.from_pretrained(tmp_path)(x, token_types=types)
    assert_close(ours, output(peer, x, token_type_ids=types), 1e-4)


def test_shards_in_16_bits_with_older_spellings(device, tmp_path):
    torch = pytest.importorskip("torch")
    peer, x = saved(tmp_path / "whole", "LlamaForCausalLM", **rope("linear")), inputs("Llama")
    expected = output(peer, x)
    peer.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="10KB")
    older = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 5.0}}
    edit_json(tmp_path / "config.json", "rope_parameters", "head_dim", "mlp_bias", **older)
    assert_close(rm.from_pretrained(tmp_path)(x), expected, 0.03)
    model = rm.from_pretrained(tmp_path, dtype="bfloat16")
    assert {w.dtype.name for w in model.parameters().values()} == {"bfloat16"}
    assert_close(model(x), expected, 0.06)


def test_a_name_is_found_in_the_cache_without_a_network(tmp_path):
    cached, commit = tmp_path / "models--me--tiny", "a" * 40
    saved(cached / "snapshots" / commit, "GPT2Model")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    code = "from renomlike import from_pretrained as f; print(f('me/tiny').task); f('me/other')"
    settings = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True)
    assert done.stdout.strip() == b"features"
    assert b"ConnectionError: from_pretrained: me/other is not in the local cache" in done.stderr


def rewrite_weights(folder, change):
    file = folder / "model.safetensors"
    safetensors.save_file(change(safetensors.load_file(file)), file)


def test_older_names_of_weights(tmp_path):
    peer, x = saved(tmp_path, "BertForMaskedLM"), inputs("Bert")

    def older(weights):
        weights["cls.predictions.decoder.weight"] = weights[
            "bert.embeddings.word_embeddings.weight"
        ]
        weights["bert.embeddings.position_ids"] = np.arange(40)
        return {key.replace("LayerNorm.weight", "LayerNorm.gamma"): w for key, w in weights.items()}

    rewrite_weights(tmp_path, older)
    model = rm.from_pretrained(tmp_path)
    assert model.head is None
    assert_close(model(x), output(peer, x), 1e-4)


def test_loading_draws_nothing_and_holds_one_copy(tmp_path):
    saved(tmp_path, "LlamaForCausalLM", hidden_size=256, intermediate_size=256, num_hidden_layers=8)
    state = pickle.dumps(np.random.get_state())
    tracemalloc.start()
    rm.from_pretrained(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * (tmp_path / "model.safetensors").stat().st_size
    assert pickle.dumps(np.random.get_state()) == state


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "t5"),
        ({"architectures": ["LlamaForDancing"]}, "LlamaForDancing"),
        ({"hidden_act": "laplace"}, "hidden_act.*laplace"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        (rope("spiral"), "rope_type.*spiral"),
        (rope("llama3"), "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (rope("linear", factor=0), "factor to 0"),
        ({"rope_scaling": "linear"}, "rope_parameters"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"num_attention_heads": 0}, "num_attention_heads.*whole number"),
        ({"num_hidden_layers": 3}, r"lacks the weight model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"no place.*layers\.1\."),
        ({"intermediate_size": 8}, r"gate_proj\.weight is \(24, 32\).*\(8, 32\)"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "score.weight.*classes="),
    ],
)
def test_what_would_be_wrong_is_refused_by_name(tmp_path, changes, message):
    saved(tmp_path, "LlamaForCausalLM")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        rm.from_pretrained(tmp_path)


def test_no_code_is_run_and_nothing_is_unpickled(tmp_path):
    saved(tmp_path, "GPT2Model")
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "own.Model"})
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="never run"), pytest.raises(ValueError, match="pickle"):
        rm.from_pretrained(tmp_path)


@pytest.mark.parametrize("architecture", ["ViTModel", "ResNetModel"])
def test_images_in_another_layout_are_named(tmp_path, architecture):
    saved(tmp_path, architecture)
    for shape in (3, 8, 8), (1, 8, 8, 3):
        with pytest.raises(ValueError, match="channels first"):
            rm.from_pretrained(tmp_path)(np.zeros(shape))


@pytest.mark.parametrize(
    "architecture",
    ["GPT2LMHeadModel", "Qwen2ForCausalLM", "BertForMaskedLM", "ViTForImageClassification"],
)
def test_a_step_on_all_weights_is_pytorchs(device, tmp_path, architecture):
    torch = pytest.importorskip("torch")
    peer, x = saved(tmp_path, architecture), inputs(architecture)
    model = rm.from_pretrained(tmp_path)
    with model.train():
        loss = rm.mean(model(x) ** 2)
    loss.grad().update(rm.Sgd(0.5, 0))
    model.save_pretrained(tmp_path / "new")
    (peer(torch.tensor(x))[0] ** 2).mean().backward()
    torch.optim.SGD(peer.parameters(), 0.5).step()
    ours = type(peer).from_pretrained(tmp_path / "new").state_dict()
    for name, tensor in peer.state_dict().items():
        assert_close(ours[name].numpy(), tensor.numpy(), 1e-4)


def test_bad_inputs_are_named(tmp_path):
    saved(tmp_path, "GPT2LMHeadModel")
    model, x = rm.from_pretrained(tmp_path), inputs("GPT2")
    for call, message in [
        (lambda: model(x[0]), r"ids is \(12,\)"),
        (lambda: model([[1, 2], [3]]), "differ in length; pad"),
        (lambda: model(x, mask=PADDED[:1]), r"mask is \(1, 12\)"),
        (lambda: model(x, mask=PADDED - 1), "0 for padding"),
        (lambda: model(np.tile(x, 4)), "48 tokens.*40 positions"),
        (lambda: rm.from_pretrained(tmp_path, task="fill-mask"), "no task"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match='the keys "ids" and "mask"'):
        model({"input_ids": x})
    model.head = rm.Dense(3, (32,))
    with pytest.raises(ValueError, match="no place for head.b"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("kind", [int, bool])
@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "LlamaForCausalLM"])
def test_an_onnx_file_follows_the_mask(architecture, kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    peer, ids, path = saved(tmp_path, architecture), inputs(architecture), tmp_path / "model.onnx"
    rm.export_onnx(rm.from_pretrained(tmp_path), (ids[:1], np.ones((1, 12), kind)), path)
    mask = (np.arange(12) != [[2], [5]]).astype(kind)
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"input_0": ids, "input_1": mask})
    assert_close(logits, output(peer, ids, mask), 1e-4)


def test_assigned_labels_reach_transformers(tmp_path):
    peer = saved(tmp_path, "BertModel")
    model = rm.from_pretrained(tmp_path, classes=2)
    for wrong in ["no"], ["no", "no"]:
        with pytest.raises(ValueError, match="2 different names"):
            model.labels = wrong
    model.labels = np.array(["no", "yes"])
    model.save_pretrained(tmp_path)
    assert type(peer.config).from_pretrained(tmp_path).label2id == {"no": 0, "yes": 1}
    assert rm.from_pretrained(tmp_path).labels == ["no", "yes"]
