"""A small transformer beside PyTorch's."""

import numpy as np
import pytest

import renomlike as rm

from ..helpers import assert_close

torch = pytest.importorskip("torch")
SYMBOLS, STEPS, WIDTH, HEADS = 11, 6, 16, 2


class Block(rm.Model):
    def __init__(self):
        self.norm1, self.norm2 = rm.LayerNorm(), rm.LayerNorm()
        self.attend = rm.MultiHeadAttention(HEADS, causal=True)
        self.up, self.down = rm.Dense(2 * WIDTH), rm.Dense(WIDTH)

    def forward(self, x, lengths):
        x = x + self.attend(self.norm1(x), lengths=lengths)
        return x + self.down(rm.gelu(self.up(self.norm2(x))))


class Transformer(rm.Model):
    def __init__(self):
        self.symbols, self.head = rm.Lookup(WIDTH, SYMBOLS), rm.Dense(SYMBOLS)
        self.params.positions = rm.Variable(np.random.randn(STEPS, WIDTH))
        self.blocks = [Block(), Block()]

    def forward(self, ids, lengths):
        x = self.symbols(ids) + self.params.positions
        for block in self.blocks:
            x = block(x, lengths)
        return self.head(x).reshape(-1, SYMBOLS)


def peer_block(block):
    peer = torch.nn.TransformerEncoderLayer(
        WIDTH, HEADS, 2 * WIDTH, 0, "gelu", batch_first=True, norm_first=True, dtype=torch.float64
    )
    ours = {name: torch.tensor(node.as_ndarray()) for name, node in block.parameters().items()}
    names = {
        "attend.{}": "self_attn.in_proj_",
        "attend.{}o": "self_attn.out_proj.",
        "up.{}": "linear1.",
        "down.{}": "linear2.",
        "norm1.{}": "norm1.",
        "norm2.{}": "norm2.",
    }
    peer.load_state_dict(
        {theirs + "weight": ours[name.format("w")].t() for name, theirs in names.items()}
        | {theirs + "bias": ours[name.format("b")].ravel() for name, theirs in names.items()}
    )
    return peer


def test_the_loss_follows_pytorch(device, float64):
    text, lengths = np.random.randint(SYMBOLS, size=(3, STEPS + 1)), np.array([STEPS, 2, 4])
    ids, labels = text[:, :-1], text[:, 1:].ravel()
    model, optimizer = Transformer(), rm.Adam(0.01)
    model(ids, lengths)

    blocks = torch.nn.ModuleList(map(peer_block, model.blocks))
    table, positions, w, b = others = [
        torch.tensor(model.parameters()[name].as_ndarray(), requires_grad=True)
        for name in ("symbols.w", "positions", "head.w", "head.b")
    ]
    peer_optimizer = torch.optim.Adam([*blocks.parameters(), *others], 0.01)
    future = torch.ones(STEPS, STEPS, dtype=torch.bool).triu(1)
    padding = torch.tensor(np.arange(STEPS) >= lengths[:, None])

    losses, expected = [], []
    for _ in range(20):
        with model.train():
            loss = rm.softmax_cross_entropy(model(ids, lengths), labels)
        loss.grad().update(optimizer)
        losses.append(float(loss))

        x = table[torch.tensor(ids)] + positions
        for block in blocks:
            x = block(x, future, padding)
        loss = torch.nn.functional.cross_entropy((x @ w + b).flatten(0, 1), torch.tensor(labels))
        peer_optimizer.zero_grad()
        loss.backward()
        peer_optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] / 4
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-6)
    assert_close(model.head.params.w, w.detach().numpy(), 1e-6)
