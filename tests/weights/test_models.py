"""Real architectures at a tiny size, each constrained in a few lines."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import manifold_caution as mc


def learns(optimizer, loss, steps=60):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return losses[-1] < losses[0] / 2


def assert_orthonormal_rows(w):
    assert_close(w @ w.mT, torch.eye(w.shape[-2]).expand(*w.shape[:-1], -1), rtol=0, atol=1e-5)


def test_a_sparse_autoencoder_with_unit_decoder_columns():
    encoder, decoder, x = nn.Linear(8, 32), nn.Linear(32, 8), torch.randn(64, 8)
    mc.constrain(decoder, "weight", mc.Sphere(), view=lambda w: w.T)
    optimizer = mc.AdamW([*encoder.parameters(), *decoder.parameters()], lr=1e-2)
    assert learns(
        optimizer, lambda: F.mse_loss(decoder(code := encoder(x).relu()), x) + 0.1 * code.mean()
    )
    assert_close(decoder.weight.norm(dim=0), torch.ones(32))


class NormalizedTransformer(nn.Module):
    """One block of nGPT: every vector that lives in the embedding's space has norm 1."""

    def __init__(self, width=8, words=11):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        sizes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 16)}
        sizes |= {"down": (16, width), "head": (width, words)}
        for name, size in sizes.items():
            self.add_module(name, nn.Linear(*size, bias=False))

    def forward(self, tokens):
        h = self.embed(tokens)
        mixed = F.scaled_dot_product_attention(*self.qkv(h).chunk(3, -1), is_causal=True)
        h = F.normalize(h.lerp(F.normalize(self.out(mixed), dim=-1), 0.3), dim=-1)
        h = F.normalize(h.lerp(F.normalize(self.down(F.silu(self.up(h))), dim=-1), 0.3), dim=-1)
        return 8 * self.head(h)


def test_ngpt():
    model, text = NormalizedTransformer(), torch.arange(11)
    mc.constrain(model, ["embed.*", "qkv.*", "up.*", "head.*"], mc.Sphere())
    mc.constrain(model, ["out.*", "down.*"], mc.Sphere(), view=lambda w: w.T)
    optimizer = mc.AdamW(model.parameters(), lr=1e-2)
    assert learns(optimizer, lambda: F.cross_entropy(model(text[:-1]), text[1:]))
    for name, weight in model.named_parameters():
        norms = weight.norm(dim=0 if name.startswith(("out", "down")) else 1)
        assert_close(norms, torch.ones_like(norms))


def test_each_head_of_a_fused_qkv_on_stiefel():
    attention, x = nn.MultiheadAttention(8, 4), torch.randn(5, 3, 8)
    mc.constrain(attention, "in_proj_weight", mc.Stiefel(), view=lambda w: w.view(3, 4, 2, 8))
    optimizer = mc.AdamW(attention.parameters(), lr=2e-2)
    assert learns(optimizer, lambda: F.mse_loss(attention(x, x, x)[0], x))
    assert_orthonormal_rows(attention.in_proj_weight.view(12, 2, 8))


def test_an_lstm_by_gate():
    lstm, x = nn.LSTM(4, 4, num_layers=2), torch.randn(6, 3, 4)
    mc.constrain(lstm, "weight_hh_*", mc.Stiefel(), view=lambda w: w.unflatten(0, (4, -1)))
    optimizer = mc.AdamW(lstm.parameters(), lr=3e-2)
    assert learns(optimizer, lambda: F.mse_loss(lstm(x)[0], x.tanh() / 2))
    assert_orthonormal_rows(
        torch.cat([*lstm.weight_hh_l0.chunk(4), *lstm.weight_hh_l1.chunk(4)]).view(8, 4, 4)
    )


def test_a_1_lipschitz_mlp():
    model, x = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1)), torch.randn(64, 3)
    mc.constrain(model, "*.weight", mc.SpectralBall())
    optimizer = mc.AdamW(model.parameters(), lr=2e-2)
    assert learns(optimizer, lambda: F.mse_loss(model(x), 2 * x[:, :1]))
    slopes = torch.pdist(model(x)) / torch.pdist(x)
    assert 0.9 < slopes.max() <= 1 + 1e-5
