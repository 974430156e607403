"""Training a textbook GPT-2 of 124M parameters with an output layer of its own."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .scripts import script, token_ids

WIDTH, HEADS, LAYERS, VOCABULARY, DROPOUT = 768, 12, 12, 50257, 0.1


class _WrittenOutNorm(nn.LayerNorm):
    def forward(self, x):
        deviation = (x.var(-1, correction=0, keepdim=True) + self.eps).sqrt()
        standard = (x - x.mean(-1, keepdim=True)) / deviation
        return self.weight * standard + self.bias


class _WrittenOutGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def _split_heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class _WrittenOutAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        keys, queries, values = (_split_heads(each(x)) for each in self.projections)
        scores = queries @ keys.mT
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu_(1)
        scores.masked_fill_(is_future, -torch.inf)
        weights = F.dropout((scores / math.sqrt(WIDTH // HEADS)).softmax(-1), DROPOUT, self.training)
        return self.output((weights @ values).transpose(1, 2).flatten(2))


class _FusedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.output = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.projection(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(*parts, dropout_p=DROPOUT if self.training else 0.0, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


class _Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


class _GPT(nn.Module):
    def __init__(self, seq, vocabulary, builtin_layers, fused_attention):
        super().__init__()
        norm = nn.LayerNorm if builtin_layers else _WrittenOutNorm
        activation = nn.GELU("tanh") if builtin_layers else _WrittenOutGELU()
        attention = _FusedAttention if fused_attention else _WrittenOutAttention
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(seq, WIDTH)
        self.layers = nn.Sequential(nn.Dropout(DROPOUT))
        for _ in range(LAYERS):
            mlp = nn.Linear(WIDTH, 4 * WIDTH), activation, nn.Linear(4 * WIDTH, WIDTH)
            self.layers.append(_Residual(norm(WIDTH), attention(), nn.Dropout(DROPOUT)))
            self.layers.append(_Residual(norm(WIDTH), *mlp, nn.Dropout(DROPOUT)))
        self.layers.extend([norm(WIDTH), nn.Linear(WIDTH, vocabulary, bias=False)])

    def forward(self, ids):
        tokens, positions = self.tokens(ids), self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.layers(tokens + positions)


@script
def training(batch, seq, dtype, builtin_layers=False, fused_attention=False, compiled=False, vocabulary=VOCABULARY):
    """The source's later steps keep the earlier ones: with bfloat16 come fused AdamW and masks that are not stored."""
    is_baseline = dtype == "float32"
    model = _GPT(seq, vocabulary, builtin_layers, fused_attention).cuda()
    _stored_masks = [torch.empty(seq, seq, device="cuda") for _ in range(LAYERS if is_baseline else 0)]
    # The float32 weights were on the card first, and the allocator keeps their segments.
    model.to(getattr(torch, dtype))
    if compiled:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), fused=None if is_baseline else True)

    def loss():
        ids, labels = token_ids(VOCABULARY, batch, seq), token_ids(VOCABULARY, batch, seq)
        return F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())

    for step in range(3):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        if step == 0:
            model.eval()
            with torch.no_grad():
                loss()
            model.train()
