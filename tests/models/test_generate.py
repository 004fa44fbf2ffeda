"""Generating, against transformers on small random models."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .peers import edit_json, saved

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")

PROMPTS = [[5, 9, 30, 4, 17, 8], [21, 3], [40, 41, 7, 7]]
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 3.0}


def theirs(peer, prompt, **settings):
    torch = pytest.importorskip("torch")
    ids = torch.tensor([prompt])
    return peer.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()


@pytest.fixture
def model(tmp_path):
    saved(tmp_path, "LlamaForCausalLM")
    return rm.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("LlamaForCausalLM", {}),
        ("MistralForCausalLM", {"sliding_window": 4}),
        ("MistralForCausalLM", {"sliding_window": 4, "head_dim": 6}),  # No kernel has this depth.
    ],
)
def test_greedy_text_is_the_same_however_a_batch_is_padded(
    device, tmp_path, architecture, settings
):
    peer, model = saved(tmp_path, architecture, **settings), rm.from_pretrained(tmp_path)
    expected = [theirs(peer, prompt, max_new_tokens=9) for prompt in PROMPTS]
    assert [row.tolist() for row in model.generate(PROMPTS, max_new_tokens=9)] == expected
    assert model.generate(PROMPTS[1], max_new_tokens=9).tolist() == expected[1]
    right = np.arange(6) < [[len(prompt)] for prompt in PROMPTS]
    for mask in right, right[:, ::-1]:
        ids = np.zeros((3, 6), int)
        ids[mask] = sum(PROMPTS, [])
        result = model.generate(ids, mask=mask, max_new_tokens=9)
        assert result.tolist() == np.c_[ids, [row[-9:] for row in expected]].tolist()


@pytest.mark.parametrize("setting", [{"repetition_penalty": 50.0}, {"no_repeat_ngram_size": 1}])
def test_padding_is_no_repetition(model, setting):
    alone = model.generate([21, 3], **setting).tolist()
    pad = alone[2]
    assert model.generate([pad, 21, 3], mask=[0, 1, 1], **setting).tolist() == [pad, *alone]


def test_ids_may_be_floats_as_a_node_holds_them(model):
    assert model.generate(rm.Node(PROMPTS[0])).tolist() == model.generate(PROMPTS[0]).tolist()


def test_frequencies_that_change_with_the_length(device, tmp_path):
    peer = saved(tmp_path, "LlamaForCausalLM", rope_parameters=DYNAMIC, max_position_embeddings=8)
    ours = rm.from_pretrained(tmp_path).generate(PROMPTS[0], max_new_tokens=20)
    assert ours.tolist() == theirs(peer, PROMPTS[0], max_new_tokens=20)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8, "max_new_tokens": 25},
        {"eos_token_id": list(range(10, 22)), "pad_token_id": 0, "max_length": 30},
        {"eos_token_id": list(range(25)), "min_new_tokens": 5, "suppress_tokens": [30, 31, 32, 33]},
        {"eos_token_id": list(range(25)), "min_new_tokens": 1, "min_length": 15},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.5, "max_new_tokens": 25},
        {"begin_suppress_tokens": list(range(45)), "no_repeat_ngram_size": 1},
        {"do_sample": True, "top_k": 1, "temperature": 0.7, "top_p": 0.9},
    ],
)
def test_it_follows_the_models_own_settings(device, tmp_path, settings):
    peer = saved(tmp_path, "Qwen2ForCausalLM")
    edit_json(tmp_path / "generation_config.json", **settings)
    model = rm.from_pretrained(tmp_path)
    expected = [theirs(peer, prompt, **settings) for prompt in PROMPTS]
    assert [model.generate(prompt).tolist() for prompt in PROMPTS] == expected
    if not settings.keys() & {"max_length", "min_length"}:  # Those count from the longest prompt.
        assert [row.tolist() for row in model.generate(PROMPTS)] == expected


@pytest.mark.parametrize("architecture", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_what_the_files_leave_out_is_as_in_transformers(tmp_path, architecture):
    kind = type(saved(tmp_path, architecture))
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", "eos_token_id")
    peer, model = kind.from_pretrained(tmp_path), rm.from_pretrained(tmp_path)
    assert model.generation_config.get("eos_token_id") == peer.generation_config.eos_token_id
    prompt = PROMPTS[0] * 5  # Fewer than 20 positions are left.
    assert model.generate(prompt).tolist() == theirs(peer, prompt)


def test_rows_stop_one_by_one(device, model):
    ids = np.array([prompt[:2] for prompt in PROMPTS])
    free = model.generate(ids, max_new_tokens=12)[:, 2:]
    stops = [free[0, 1], free[1, 4], free[2, 9]]
    lengths = np.isin(free, stops).argmax(1) + 1
    expected = np.where(np.arange(12) < lengths[:, None], free, 49)[:, : lengths.max()]
    settings = {"max_new_tokens": 12, "eos_token_id": stops, "pad_token_id": 49}
    assert model.generate(ids, **settings)[:, 2:].tolist() == expected.tolist()
    assert np.array(list(model.stream(ids, **settings))).T.tolist() == expected.tolist()
    assert next(model.stream(ids[0])) == free[0, 0]


def test_a_seed_repeats_a_sample_and_leaves_numpy_alone(device, model):
    a, b, c = (
        model.generate(PROMPTS[0], temperature=1.5, seed=seed).tolist() for seed in (1, 1, 2)
    )
    model.generate(PROMPTS[0], max_new_tokens=1)  # Nor does a greedy choice draw anything.
    assert a == b != c and np.random.rand() == np.random.RandomState(0).rand()


def test_generating_in_training_changes_no_mode(tmp_path):
    saved(tmp_path, "GPT2LMHeadModel")
    model = rm.from_pretrained(tmp_path)
    expected = model.generate(PROMPTS[0])
    model.set_models(inference=False)
    with model.train():
        assert np.array_equal(model.generate(PROMPTS[0]), expected)
    assert not any(layer.inference for layer in model.iter_models())


@pytest.mark.gpu
def test_the_gpu_replays_the_step(gpu, model, monkeypatch):
    calls, forward = [], type(rm.add_lora(model)).forward
    monkeypatch.setattr(type(model), "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    model.generate(PROMPTS, max_new_tokens=20)
    assert len(calls) == 3  # The prompts, a plain step, and the recorded one.


def test_hooks_and_layers_of_ones_own_see_every_step(device, model):
    expected, seen = model.generate(PROMPTS[0], max_new_tokens=8).tolist(), []
    stream = model.stream(PROMPTS[0], max_new_tokens=8)
    early = [next(stream) for _ in range(4)]
    with model.norm.add_hook(seen.append):
        assert early + list(stream) == expected[-8:] and len(seen) == 4

    class Norm(rm.Model):
        def forward(self, x):
            return self.inner(x)

    model.norm, model.norm.inner = Norm(), model.norm
    assert model.generate(PROMPTS[0], max_new_tokens=8).tolist() == expected


def test_a_cache_continues_the_logits(device, model):
    ids, cache = np.array(PROMPTS[:1]), model.new_cache(6)
    pieces = [model(part, cache=cache).as_ndarray() for part in np.split(ids, [3, 4], 1)]
    assert_close(np.concatenate(pieces, 1), model(ids), 1e-4)


def test_what_cannot_be_done_is_named(model):
    assert model.generate(PROMPTS[1], max_new_tokens=0).tolist() == PROMPTS[1]
    for ids, settings, message in [
        ([[1], []], {}, "at least one"),
        ("text", {}, "whole numbers"),
        ([1.5], {}, "whole numbers"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"max_tokens": 3}, "max_tokens"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1, 2], {"max_length": 2}, "no room"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.generate(ids, **settings)
    model.generation_config["num_beams"] = 4
    with pytest.raises(ValueError, match="num_beams=4"):
        model.generate([1])
    assert len(model.generate([1], num_beams=None)) == 21
