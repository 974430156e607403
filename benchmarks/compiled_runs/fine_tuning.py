"""Fine-tuning Llama on one card in bfloat16 with packed batches, as torchtune's recipes did in late 2024.

Each block is compiled by itself, inside its checkpoint, and so is the loss. The embedding and the head are eager.
"""

import json
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from metatensor.torch.steps.loss_options import with_offloaded_activations
from metatensor.torch.steps.optimizers import find_optimizer

from ..published.figures import FOLDER
from ..published.norms import unit_rms
from ..published.scripts import tensor, token_ids
from ..timings.rounds import timed

HEAD_SIZE, POSITIONS, LOSS_CHUNKS = 128, 131072, 8
# The data set decides the documents in a pack. Alpaca's have about this many tokens.
DOCUMENT = 200
# NF4 has a byte for two weights, and another for the scale of each block.
NF4_BLOCK = 64


class _Norm(nn.RMSNorm):
    def forward(self, x):
        return unit_rms(x.float()).to(x.dtype) * self.weight


class _ProductWithNF4(torch.autograd.Function):
    """Unpacks its weight in each pass, with ordinary operators, which Inductor fuses."""

    @staticmethod
    def unpack(packed, scales):
        codes = torch.stack([packed >> 4, packed & 15], -1).flatten(1).unflatten(1, (-1, NF4_BLOCK))
        return (codes.bfloat16() * scales.bfloat16()).flatten(1)

    @staticmethod
    def forward(context, x, packed, scales):
        context.save_for_backward(packed, scales)
        return F.linear(x, _ProductWithNF4.unpack(packed, scales))

    @staticmethod
    def backward(context, gradient):
        return gradient @ _ProductWithNF4.unpack(*context.saved_tensors), None, None


class _Linear(nn.Module):
    def __init__(self, inputs, outputs, rank, is_nf4):
        super().__init__()
        self.is_nf4 = is_nf4
        if is_nf4:
            self.register_buffer("packed", torch.empty(outputs, inputs // 2, dtype=torch.uint8))
            self.register_buffer("scales", torch.empty(outputs, inputs // NF4_BLOCK, 1, dtype=torch.int8))
        else:
            self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.adapter = None
        if rank:
            self.adapter = nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False))

    def forward(self, x):
        base = _ProductWithNF4.apply(x, self.packed, self.scales) if self.is_nf4 else F.linear(x, self.weight)
        return base if self.adapter is None else base + 2 * self.adapter(x)


def _rotated(x, turns):
    (real, imaginary), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), turns.unsqueeze(2).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(3).to(x.dtype)


class _Block(nn.Module):
    def __init__(self, config, rank, adapted, nf4):
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        shared = config["num_key_value_heads"] * HEAD_SIZE
        shapes = {"q": (width, width), "k": (width, shared), "v": (width, shared), "output": (width, width)}
        shapes |= {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        for name, shape in shapes.items():
            self.add_module(name, _Linear(*shape, rank if name in adapted else 0, nf4))
        self.attention_norm, self.mlp_norm = _Norm(width), _Norm(width)

    def _attend(self, x, table, positions, mask):
        queries, keys, values = (layer(x).unflatten(-1, (-1, HEAD_SIZE)) for layer in (self.q, self.k, self.v))
        queries, keys = (_rotated(part, table[positions]).transpose(1, 2) for part in (queries, keys))
        group = queries.shape[1] // keys.shape[1]
        keys, values = (part.repeat_interleave(group, 1) for part in (keys, values.transpose(1, 2)))
        return self.output(flex_attention(queries, keys, values, block_mask=mask).transpose(1, 2).flatten(2))

    def forward(self, x, context):
        x = x + self._attend(self.attention_norm(x), *context)
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class _Llama(nn.Module):
    def __init__(self, config, checkpointing, chunks, **options):
        super().__init__()
        width, vocabulary = config["hidden_size"], config["vocab_size"]
        self.checkpointing, self.chunks = checkpointing, chunks
        self.embedding, self.norm = nn.Embedding(vocabulary, width), _Norm(width)
        self.blocks = nn.ModuleList(_Block(config, **options) for _ in range(config["num_hidden_layers"]))
        is_tied = config["tie_word_embeddings"]
        self.head = self.embedding.weight if is_tied else nn.Parameter(torch.empty(vocabulary, width))

    def forward(self, ids, *context):
        x = self.embedding(ids)
        for block in self.blocks:
            x = checkpoint(block, x, context, use_reentrant=False) if self.checkpointing else block(x, context)
        x = self.norm(x)
        if self.chunks == 1:
            return [F.linear(x, self.head).float()]
        return [F.linear(chunk, self.head) for chunk in x.chunk(self.chunks, 1)]


def _summed_loss(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="sum")


def _in_one_document(batch, head, query, key):
    return (query >= key) & (query // DOCUMENT == key // DOCUMENT)


def _step_on_gradient(optimizer, parameter):
    optimizer.step()
    optimizer.zero_grad()


# PyTorch's counters do not show a paged optimizer's state, so one without state stands for it.
_OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adamw8bit": find_optimizer("adamw8bit"),
    "paged": partial(torch.optim.SGD, foreach=False),
}


@timed
def fine_tuning(
    model,
    batch,
    seq,
    chunked_loss=True,
    checkpointing=True,
    offloading=False,
    optimizer="adamw",
    step_in_backward=False,
    rank=0,
    adapted=(),
    nf4=False,
):
    """With a `rank`, only adapters on the `adapted` layers are trained."""
    config = json.loads((FOLDER / "configs" / f"{model}.json").read_text("utf-8"))
    chunks = LOSS_CHUNKS if chunked_loss else 1
    network = _Llama(config, checkpointing, chunks, rank=rank, adapted=adapted, nf4=nf4).bfloat16().cuda()
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(not rank or "adapter" in name)
    for block in network.blocks:
        block.compile()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if step_in_backward:
        for parameter in trained:
            own = _OPTIMIZERS[optimizer]([parameter])
            parameter.register_post_accumulate_grad_hook(partial(_step_on_gradient, own))
    shared = None if step_in_backward else _OPTIMIZERS[optimizer](trained)
    table, loss_of = tensor(POSITIONS, HEAD_SIZE // 2, 2), torch.compile(_summed_loss)
    mask = torch.compile(create_block_mask)(_in_one_document, None, None, seq, seq, device="cuda")
    forward = with_offloaded_activations(_Llama.__call__) if offloading else _Llama.__call__

    def loss():
        ids = token_ids(config["vocab_size"], batch, seq)
        parts = [part.flatten(0, 1) for part in forward(network, ids, table, token_ids(seq, batch, seq), mask)]
        return sum(loss_of(part, labels.flatten()) for part, labels in zip(parts, ids.chunk(chunks, 1)))

    def step():
        loss().backward()
        if shared is not None:
            _step_on_gradient(shared, None)

    return step
