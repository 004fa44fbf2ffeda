"""Adapters: training them alone, and merging them."""

import copy
import pickle

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close
from .peers import inputs, output, saved


def train(model, x, steps=3):
    """The names of the parameters that moved."""
    before, opt = {name: w.as_ndarray() for name, w in model.parameters().items()}, rm.Adam(0.01)
    for _ in range(steps):
        with model.train():
            loss = rm.mean((model(x) - 1) ** 2)
        loss.grad().update(opt)
    return {
        name for name, w in model.parameters().items() if (w.as_ndarray() != before[name]).any()
    }


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_merged_fine_tune_loads_in_transformers(device, tmp_path, architecture):
    peer, x = saved(tmp_path, architecture), inputs(architecture)
    model = rm.add_lora(rm.from_pretrained(tmp_path), rank=2)
    assert_close(model(x), output(peer, x), 1e-4)
    moved = train(model, x)
    assert len(moved) == 16 and all(".lora." in name for name in moved)
    tuned = model(x).as_ndarray()
    with pytest.raises(ValueError, match="merge_lora"):
        model.save_pretrained(tmp_path)
    rm.merge_lora(model).save_pretrained(tmp_path)
    assert abs(tuned - output(peer, x)).max() > 0.1
    assert_close(output(type(peer).from_pretrained(tmp_path), x), tuned, 1e-4)


def test_transformers_layers_each_get_their_own_factors(device, tmp_path):
    peer, x = saved(tmp_path, "LlamaForCausalLM"), inputs("Llama")
    model = rm.add_lora(rm.from_pretrained(tmp_path), rank=2, targets=["q_proj", "v_proj"])
    train(model, x)
    rm.merge_lora(model).save_pretrained(tmp_path)
    old, new = peer.state_dict(), type(peer).from_pretrained(tmp_path).state_dict()
    changes = {key: (new[key] - old[key]).numpy() for key in old if not new[key].equal(old[key])}
    assert [key.split(".")[-2] for key in changes] == ["q_proj", "v_proj"] * 2
    assert [np.linalg.matrix_rank(change, 1e-5) for change in changes.values()] == [2] * 4
    assert np.linalg.matrix_rank(np.concatenate(list(changes.values())[:2]), 1e-5) == 4


def test_a_tied_head_gets_no_gradient(device):
    table, x = rm.Lookup(4, 9).freeze(), rm.Variable(np.ones((2, 4)))
    head = table.params.w.T
    grads = rm.sum(x @ head).grad()
    assert grads.get(head, None) is None
    assert_close(grads.get(x), np.ones((2, 9)) @ table.params.w.as_ndarray())


def test_a_new_head_is_trained_whole(tmp_path):
    saved(tmp_path, "BertForMaskedLM")
    model = rm.add_lora(rm.from_pretrained(tmp_path, classes=3), targets="blocks.1.*.qkv")
    adapter = {f"blocks.1.attention.qkv.lora.w.{name}" for name in "ab"}
    assert train(model, inputs("Bert")) == adapter | {"head.w", "head.b", "pooler.w", "pooler.b"}


@pytest.mark.gpu
def test_a_16_bit_model_stays_in_16_bits(gpu, tmp_path):
    saved(tmp_path, "LlamaForCausalLM")
    model, x = rm.add_lora(rm.from_pretrained(tmp_path, "bfloat16")), inputs("Llama")
    assert len(train(model, x)) == 16
    with model.train():  # Inference hands its result over in float32.
        assert model(x).dtype.name == "bfloat16"
    tuned = model(x)
    assert_close(rm.merge_lora(model)(x), tuned, 0.06)
    text = model.generate(x[:, :3], max_new_tokens=6)
    logits = model(text[:, :-1]).as_ndarray()[:, 2:]
    assert_close(np.take_along_axis(logits, text[:, 3:, None], 2)[..., 0], logits.max(2), 0.06)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_a_captured_fine_tune_follows_new_batches(gpu, tmp_path, architecture):
    saved(tmp_path, architecture, pad_token_id=0)
    plain = rm.add_lora(rm.from_pretrained(tmp_path, classes=3))
    masks = np.arange(12) < np.random.randint(4, 12, (6, 2, 1))
    batches = [(inputs(architecture) * m, 1 * m, np.random.randint(3, size=2)) for m in masks]
    losses = []
    for model, wrap in (copy.deepcopy(plain), rm.capture), (plain, lambda step: step):

        def step(ids, mask, labels, model=model, opt=rm.Sgd(0.02)):  # noqa: B008
            with model.train():
                loss = rm.softmax_cross_entropy(model(ids, mask), labels)
            loss.grad().update(opt)
            return loss

        run = wrap(step)
        losses.append([run(*batch).item() for batch in batches])
    assert_close(np.array(losses[0]), np.array(losses[1]), 1e-4)


def test_a_copy_with_adapters_is_a_model_of_its_own(tmp_path):
    peer, x = saved(tmp_path, "LlamaForCausalLM"), inputs("Llama")
    model = rm.add_lora(rm.from_pretrained(tmp_path))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert len(train(twin, x)) == 16
        rm.merge_lora(twin).save_pretrained(tmp_path / "twin")
        assert_close(rm.from_pretrained(tmp_path / "twin")(x), twin(x))
    assert_close(model(x), output(peer, x), 1e-4)


def test_blocks_can_be_recomputed(device, tmp_path):
    saved(tmp_path, "LlamaForCausalLM")
    plain, x = rm.add_lora(rm.from_pretrained(tmp_path)), inputs("Llama")
    model, runs = copy.deepcopy(plain), []
    model.recompute = True
    for block in model.blocks:
        block.mlp.activation = lambda h: runs.append(1) or rm.swish(h)
    assert train(model, x, 2) == train(plain, x, 2) and len(runs) == 2 * 2 * 2
    assert_close(model(x), plain(x), 1e-4)
    assert model.generate(x[0]).tolist() == plain.generate(x[0]).tolist()


def test_a_16_bit_classifier_takes_small_steps(device, tmp_path):
    saved(tmp_path, "BertForSequenceClassification")
    model = rm.add_lora(rm.from_pretrained(tmp_path, "bfloat16"))
    before = model.head.params.w.as_ndarray()
    with model.train():
        loss = rm.softmax_cross_entropy(model(inputs("Bert")), [0, 0])
    loss.grad().update(rm.Adam(1e-5))
    assert (model.head.params.w.as_ndarray() != before).all()


def test_trainer_passes_the_mask_on(tmp_path):
    peer = saved(tmp_path, "BertForSequenceClassification")
    model, x, y = rm.add_lora(rm.from_pretrained(tmp_path)), inputs("Bert"), np.array([0, 1])
    mask = np.arange(12) < [[3], [7]]
    expected = rm.softmax_cross_entropy(output(peer, x, mask), y).item()
    trainer = rm.Trainer(model, 1, rm.softmax_cross_entropy, 2, rm.Sgd(1e-9), events={})
    for batch in (x, mask, y), {"ids": x, "mask": mask, "label": y}:
        assert trainer.evaluate([batch])["loss"] == pytest.approx(expected, rel=1e-4)


def own_model():
    return rm.Sequential([rm.Dense(8, (4,)), rm.MultiHeadAttention(2, input_size=8)])


def test_adapters_of_any_model_are_saved_alone_and_merged(device, tmp_path):
    model, x = own_model(), np.random.randn(2, 3, 4)
    twin = rm.add_lora(copy.deepcopy(model), rank=2, alpha=3)
    assert len(train(rm.add_lora(model, rank=2, alpha=3), x)) == 6
    tuned = model(x).as_ndarray()
    model.save(tmp_path / "adapters.h5", only="*.lora.*")
    twin.load(tmp_path / "adapters.h5", only="*.lora.*")
    assert_close(twin(x), tuned)
    assert_close(rm.merge_lora(model)(x), tuned)
    assert train(model, x, 1) == set(own_model().parameters())


def test_mistakes_are_named_and_change_nothing():
    model = own_model()
    for call, message in [
        (lambda: rm.add_lora(model, rank=0), "rank"),
        (lambda: rm.add_lora(model, targets="q_proj"), "q_proj.*l0, l1"),
        (lambda: rm.add_lora(rm.Dense(3)), "no weights yet"),
        (lambda: rm.add_lora(rm.add_lora(own_model())), "already"),
        (lambda: rm.merge_lora(model), "no adapters"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert train(model, np.random.randn(2, 3, 4), 1) == set(model.parameters())
