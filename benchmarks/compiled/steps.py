"""Small steps that call `torch.compile` as scripts do. Each runs for real, or is given to `estimate_memory`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.accuracy import convnet

VOCABULARY = 2000
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 384,
}


class Block(nn.Module):
    def __init__(self, dropout, writes_out_attention):
        super().__init__()
        self.before, self.qkv, self.out = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(128, 128)
        self.mlp = nn.Sequential(
            nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128), nn.Dropout(dropout)
        )
        self.writes_out_attention = writes_out_attention

    def forward(self, x):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        if self.writes_out_attention:
            attended = (torch.tanh(q @ k.mT / 50) * 50).softmax(-1) @ v
        else:
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """`call(block, x)` runs a block, and `before_head` hears of the last block's result."""

    def __init__(self, dropout=0.0, writes_out_attention=False, call=nn.Module.__call__, before_head=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 128), nn.Linear(128, VOCABULARY, bias=False)
        self.blocks = nn.ModuleList(Block(dropout, writes_out_attention) for _ in range(2))
        self.call, self.before_head = call, before_head

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = self.call(block, x)
        if self.before_head is not None:
            self.before_head(x)
        return self.head(x)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 + x * (1 - gate))


class OwnActivation(nn.Module):
    def forward(self, x):
        return Swish.apply(x)


def mlp(activation=nn.GELU, width=512):
    return nn.Sequential(
        *[nn.Sequential(nn.LayerNorm(64), nn.Linear(64, width), activation(), nn.Linear(width, 64)) for _ in range(3)]
    )


def unet():
    import diffusers

    return diffusers.UNet2DModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        norm_num_groups=8,
    )


def dit():
    import diffusers

    return diffusers.DiTTransformer2DModel(num_attention_heads=4, attention_head_dim=32, in_channels=3, num_layers=1)


def autoencoder():
    import diffusers

    return diffusers.AutoencoderKL(block_out_channels=(32,), norm_num_groups=8, mid_block_add_attention=False)


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2, **options))


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def resnet():
    return hf.ResNetModel(hf.ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128], embedding_size=32))


def vit():
    return hf.ViTModel(hf.ViTConfig(**TEXT, image_size=96, patch_size=8), add_pooling_layer=False)


def tokens():
    return (torch.randint(VOCABULARY, (8, 192)),)


def images(side=96):
    return (torch.randn(8, 3, side, side),)


def series():
    return (torch.randn(8, 256, 64),)


def noised():
    return torch.randn(8, 3, 32, 32), torch.randint(1000, (8,))


def own_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def cross_entropy(logits, ids):
    return functional.cross_entropy(logits.float().flatten(0, 1), ids.flatten())


def next_token(model, ids):
    return cross_entropy(model(ids), ids)


def compiled_next_token(model, ids):
    return torch.compile(cross_entropy)(model(ids), ids)


def mean_square(model, *inputs):
    output = model(*inputs)
    return (output if isinstance(output, torch.Tensor) else output[0]).float().square().mean()


def with_classes(model, x, times):
    return mean_square(model, x, times, times)


@dataclass(frozen=True)
class Step:
    """`compiles` is "model", "loss" for the model with its loss, "optimizer", or the path of a list of blocks."""

    build: Callable
    inputs: Callable
    loss: Callable
    compiles: str = "model"
    trains: bool = True
    autocast: bool = False
    accumulation: int = 1

    def prepared(self):
        """The model and its inputs."""
        torch.manual_seed(0)
        model = self.build().train(self.trains)
        if self.compiles not in ("model", "loss", "optimizer"):
            for block in model.get_submodule(self.compiles):
                block.compile()
        return model, *self.inputs()

    def run(self, model, *inputs):
        called = torch.compile(model) if self.compiles == "model" else model
        loss = torch.compile(self.loss) if self.compiles == "loss" else self.loss
        if not self.trains:
            with torch.no_grad():
                return loss(called, *inputs)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=self.compiles == "optimizer")
        update = torch.compile(optimizer.step) if self.compiles == "optimizer" else optimizer.step
        for _ in range(2):
            for _ in range(self.accumulation):
                with torch.autocast("cpu", torch.bfloat16) if self.autocast else nullcontext():
                    value = loss(called, *inputs)
                value.backward()
            update()
            optimizer.zero_grad()
        return None


TUNING = {
    "mlp": Step(mlp, series, mean_square),
    "mlp-own-function": Step(partial(mlp, OwnActivation), series, mean_square, "loss"),
    "mlp-optimizer": Step(partial(mlp, width=8192), lambda: (torch.randn(2, 64),), mean_square, "optimizer"),
    "gpt": Step(Gpt, tokens, next_token, "loss"),
    "gpt-eager-loss": Step(Gpt, tokens, next_token),
    "gpt-blocks": Step(Gpt, tokens, compiled_next_token, "blocks"),
    "gpt-dropout-autocast": Step(partial(Gpt, 0.1), tokens, next_token, "loss", autocast=True),
    "gpt-checkpoints": Step(partial(Gpt, call=partial(checkpoint, use_reentrant=False)), tokens, next_token, "loss"),
    "gpt-item": Step(partial(Gpt, before_head=lambda x: x.mean().item()), tokens, next_token, "loss"),
    "llama": Step(llama, tokens, own_loss),
    "llama-blocks-checkpoints": Step(lambda: checkpointed(llama()), tokens, own_loss, "model.layers"),
    "llama-inference": Step(llama, tokens, mean_square, trains=False),
    "bert": Step(lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokens, own_loss),
    "vit": Step(vit, images, mean_square),
    "convnet": Step(convnet, images, mean_square),
    "convnet-inference": Step(convnet, images, mean_square, trains=False),
    "resnet": Step(resnet, images, mean_square),
    "unet": Step(unet, noised, mean_square),
    "dit": Step(dit, noised, with_classes),
    "autoencoder-inference": Step(autoencoder, partial(images, 48), mean_square, trains=False),
}
# These were chosen before any estimate was made, and only the error of gpt2 has led to a change.
HELD_OUT = {
    "gpt-capped-attention": Step(partial(Gpt, writes_out_attention=True), tokens, next_token, "loss"),
    "gpt-disabled-accumulation": Step(
        partial(Gpt, before_head=torch.compiler.disable(lambda x: None)), tokens, next_token, "loss", accumulation=2
    ),
    "gpt2": Step(
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, n_embd=128, n_layer=2, n_head=4)),
        tokens,
        own_loss,
    ),
    "qwen3-checkpoints": Step(
        lambda: checkpointed(hf.Qwen3ForCausalLM(hf.Qwen3Config(**TEXT, num_key_value_heads=2, head_dim=32))),
        tokens,
        own_loss,
    ),
    "encoder": Step(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True), 2),
        series,
        mean_square,
    ),
    "convnext": Step(
        lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, depths=[1, 1], hidden_sizes=[48, 96])),
        images,
        mean_square,
    ),
    "regnet": Step(
        lambda: hf.RegNetModel(hf.RegNetConfig(depths=[1, 1], hidden_sizes=[64, 128], groups_width=16)),
        images,
        mean_square,
    ),
    "resnet-inference": Step(resnet, images, mean_square, trains=False),
    "unet-inference": Step(unet, noised, mean_square, trains=False),
    "dit-blocks-autocast": Step(dit, noised, with_classes, "transformer_blocks", autocast=True),
}
STEPS = TUNING | HELD_OUT
