"""Pre-training Llama 3 8B on one rank of FSDP2, in bfloat16 over float32 shards, with selective checkpointing."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import metatensor as mt
from metatensor.torch import fake_mode, train_step

from .attention import rotated_as_complex
from .layers import GatedMLP
from .norms import unit_rms

WIDTH, INNER, HEADS, KEY_HEADS, HEAD_SIZE, LAYERS, VOCABULARY = 4096, 14336, 32, 8, 128, 32, 128256


class _Norm(nn.RMSNorm):
    def forward(self, x):
        return unit_rms(x.float()).to(x.dtype) * self.weight


def _keep_attention_and_every_other_product():
    products = {False: itertools.count(), True: itertools.count()}

    def is_kept(context, operator, *args, **kwargs):
        if operator == torch.ops.aten.mm.default:
            return next(products[context.is_recompute]) % 2 == 0
        return "scaled_dot_product" in operator.name()

    return create_selective_checkpoint_contexts(is_kept)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = _Norm(WIDTH), _Norm(WIDTH)
        self.projections = nn.ModuleList(
            nn.Linear(WIDTH, heads * HEAD_SIZE, bias=False) for heads in (HEADS, KEY_HEADS, KEY_HEADS)
        )
        self.output, self.mlp = nn.Linear(WIDTH, WIDTH, bias=False), GatedMLP(WIDTH, INNER)

    def _attend(self, x, turns):
        queries, keys, values = (each(x).unflatten(-1, (-1, HEAD_SIZE)) for each in self.projections)
        queries, keys = rotated_as_complex(turns, queries, keys)
        keys, values = (each.repeat_interleave(HEADS // KEY_HEADS, 2) for each in (keys, values))
        # The source's PyTorch chose this kernel on an H100.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            parts = (each.transpose(1, 2) for each in (queries, keys, values))
            mixed = F.scaled_dot_product_attention(*parts, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def _compute(self, x, turns):
        x = x + self._attend(self.attention_norm(x), turns)
        return x + self.mlp(self.mlp_norm(x))

    def forward(self, x, turns):
        options = {"use_reentrant": False, "preserve_rng_state": False}
        return checkpoint(self._compute, x, turns, context_fn=_keep_attention_and_every_other_product, **options)


class _Llama(nn.Module):
    def __init__(self, seq):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(_Block() for _ in range(LAYERS))
        self.norm, self.head = _Norm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.register_buffer("turns", torch.empty(1, seq, HEAD_SIZE // 2, dtype=torch.complex64))

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


def _loss(model, ids):
    # The source has FSDP's mixed precision alone. `train_step` adds autocast to that, which would change the casts.
    with torch.autocast("cuda", enabled=False):
        logits = model(ids)
        return F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


def llama_3_8b(batch, seq, ranks, compiled=False):
    with fake_mode():
        model = _Llama(seq).cuda()
    if compiled:
        # The source compiles each block around its checkpoint, and neither the head nor the loss.
        for block in model.blocks:
            block.forward = torch.compile(block.forward)
    step = train_step(model, "adamw", loss=_loss, autocast="bfloat16", world_size=ranks)
    return mt.estimate_memory(step, mt.spec(f"int64[{batch}, {seq}]@cuda")).at()
