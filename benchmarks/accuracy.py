"""`make accuracy`: one symbolic trace against the CPU allocator's real peak, beside PyTorch's MemTracker."""

import copy
import statistics
import sys
import time
import timeit
import warnings

import torch
import transformers as hf
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

import metatensor as mt
from metatensor.torch import decode_step, train_step
from metatensor.torch.steps.steps import inference_step
from tests.memory_oracle import real_peak

TEXT = {
    "vocab_size": 4000,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 384,
}
TOKENS, IMAGES, SERIES = "int64[batch, seq]", "float32[batch, 3, seq, seq]", "float32[batch, seq, 64]"


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(64, 128, 2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.head(self.layers(x)[0])


def convnet():
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)
        )

    return nn.Sequential(
        block(3, 32), block(32, 64), block(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    )


def with_lora(model):
    import peft

    return peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules="all-linear"), model)


MODELS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=4000, n_embd=128, n_layer=3, n_head=4)), TOKENS),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2)), TOKENS),
    "llama-lora": (lambda: with_lora(MODELS["llama"][0]()), TOKENS),
    "llama-bf16": (lambda: MODELS["llama"][0]().bfloat16(), TOKENS),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), TOKENS),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig(**TEXT, image_size=96, patch_size=8)), IMAGES),
    "resnet": (lambda: hf.ResNetModel(hf.ResNetConfig(depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512])), IMAGES),
    "mobilenet": (lambda: hf.MobileNetV2Model(hf.MobileNetV2Config()), IMAGES),
    "convnet": (convnet, IMAGES),
    "encoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), 2), SERIES),
    "mlp": (
        lambda: nn.Sequential(*[nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(4)]),
        SERIES,
    ),
    "gru": (lambda: Recurrent(nn.GRU), SERIES),
    "lstm": (lambda: Recurrent(nn.LSTM), SERIES),
}
# ViT takes one size of image, and MobileNet pins it.
FIXED_SIDES = ("vit", "mobilenet")
SMALL = {"batch": 1, "seq": 8}
STEPS = [
    *[(name, inference_step, {}) for name in MODELS if "lora" not in name],
    *[(name, train_step, {}) for name in MODELS],
    *[("llama", train_step, {"optimizer_form": form, "sizes": SMALL}) for form in ("loop", "foreach", "fused")],
    ("gpt2", train_step, {"optimizer": "sgd", "momentum": 0.9, "optimizer_form": "foreach", "sizes": SMALL}),
    ("bert", train_step, {"optimizer": "adam", "accumulation": 2}),
    ("llama", train_step, {"optimizer": "adafactor", "sizes": SMALL}),
    ("llama", train_step, {"autocast": "bfloat16"}),
    ("bert", inference_step, {"autocast": "bfloat16"}),
    ("llama", train_step, {"checkpointing": True}),
    ("mlp", train_step, {"checkpointing": True}),
    ("bert", train_step, {"freeze": ["bert.encoder.layer.0.*", "bert.embeddings.*"]}),
    ("llama", decode_step, {}),
    ("gpt2", decode_step, {}),
]


def real_input(spec, batch, seq):
    if spec == TOKENS:
        return torch.randint(4000, (batch, seq))
    return torch.randn((batch, 3, seq, seq) if spec == IMAGES else (batch, seq, 64))


def tracked_peak(model, make_step, x):
    """MemTracker under FakeTensorMode, as its documentation uses it. None where that fails."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    tracker = MemTracker()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            twins = {id(each): mode.from_tensor(each) for each in (*model.parameters(), *model.buffers())}
            fake, x = copy.deepcopy(model, twins), mode.from_tensor(x)
            tracker.track_external(fake, x)
            # It refuses a second forward pass unless its statistics by module are reset.
            with (
                register_module_forward_pre_hook(
                    lambda module, _: tracker.reset_mod_stats() if module is fake else None
                ),
                tracker,
            ):
                make_step(fake)(x)
    except Exception:
        return None
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def measure(name, kind, options):
    build, spec = MODELS[name]
    options = dict(options)
    sizes = options.pop("sizes", {"batch": 6, "seq": 96})
    torch.manual_seed(0)
    model, x = build(), real_input(spec, **sizes)
    memory = mt.estimate_memory(kind(model, **options), mt.spec(spec))
    ours = memory.at(**sizes).peak
    started = time.perf_counter()
    tracked = tracked_peak(model, lambda fake: kind(fake, **options), x)
    tracking = time.perf_counter() - started
    # The first of these works the formula out, and the median leaves that aside.
    others = [{"batch": batch, "seq": 96 if name in FIXED_SIDES else 75 + batch} for batch in range(3, 8)]
    speedup = tracking / statistics.median(timeit.timeit(lambda at=at: memory.at(**at).peak, number=1) for at in others)
    real = real_peak(kind(model, **options), x, held=[model])
    return real, ours / real - 1, tracked and tracked / real - 1, speedup


def main():
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_num_threads(1)
    errors = {"metatensor": [], "MemTracker": []}
    print(f"{'step':64} {'real MiB':>9} {'ours':>8} {'MemTracker':>11} {'.at() speed-up':>15}")
    for name, kind, options in STEPS:
        label = " ".join(
            [
                name,
                kind.__name__.removesuffix("_step"),
                *[f"{key}={value}" for key, value in options.items() if key != "sizes"],
            ]
        )
        if len(sys.argv) < 2 or any(word in label for word in sys.argv[1:]):
            real, ours, tracked, speedup = measure(name, kind, options)
            errors["metatensor"].append(abs(ours))
            errors["MemTracker"] += [] if tracked is None else [abs(tracked)]
            theirs = f"{'fails':>11}" if tracked is None else f"{tracked:+11.2%} {speedup:15.0f}"
            print(f"{label[:64]:64} {real / 2**20:9.1f} {ours:+8.2%} {theirs}", flush=True)
    for tool, found in errors.items():
        if found:
            print(
                f"{tool}: median {statistics.median(found):.2%}, {sum(each <= 0.02 for each in found)} "
                f"of {len(found)} within 2%, worst {max(found):.2%}"
            )


if __name__ == "__main__":
    main()
