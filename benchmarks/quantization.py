"""Compare quantised sizes with the real libraries on the CPU, and with published checkpoints.

    pip install bitsandbytes compressed-tensors
    python -m benchmarks.quantization [--record]

`--record` writes what the libraries gave to the file that the tests read, so that the tests need neither. With
bitsandbytes installed, importing peft would ask the model hub for a kernel.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

import metatensor as mt
from metatensor.torch import fake_mode, train_step
from metatensor.workloads.adapters import add_lora
from metatensor.workloads.hub.target import hub_target
from metatensor.workloads.model import HubOptions
from metatensor.workloads.preparation import Preparation, prepared
from metatensor.workloads.quantization import quantize

from .checkpoints import target_of

RECORD = Path(__file__).parent.parent / "tests" / "workloads" / "quantization" / "real_bytes.json"
SMALL = dict(hidden_size=256, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4, vocab_size=300)
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=2)),
    # Conv1D, a tied head, and sizes that are no multiples of a block.
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=100, n_head=4)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=2)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(d_model=64, d_ff=128, num_layers=1, vocab_size=300)),
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL)),
}
NF4 = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="float32")
BITSANDBYTES = {
    "nf4": NF4,
    "fp4-dq": dict(load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage="bfloat16"),
    "skipping": NF4 | dict(llm_int8_skip_modules=["down_proj", "model.layers.0.self_attn", "attention"]),
    "int8": dict(load_in_8bit=True),
}
SCHEMES = [
    "W4A16",
    "W4A16_ASYM",
    "W3A16",
    "W8A16",
    "W8A8",
    "W4A8",
    "W4AFP8",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "NVFP4",
    "NVFP4A16",
    "MXFP4",
    "MXFP8",
]
IGNORED = ["lm_head", "re:.*1.*down_proj"]
OPTIMIZERS = ["AdamW8bit", "Adam8bit", "PagedAdamW8bit", "PagedAdamW32bit", "Lion8bit"]
TOKENS = torch.zeros(2, 64, dtype=torch.int64)


class Published(NamedTuple):
    model: str
    method: str
    nbytes: float
    source: str


_INDEX = "total_size in the index of {}, as public repositories quote it"
PUBLISHED = [
    Published("qwen2.5-7b", "awq", 5_570_747_392, _INDEX.format("Qwen2.5-7B's AWQ checkpoint")),
    Published("qwen2.5-7b", "gptq", 5_575_277_568, _INDEX.format("Qwen2.5-7B's GPTQ-Int4 checkpoint")),
    Published("qwen2.5-14b", "awq", 9_980_028_928, _INDEX.format("Qwen2.5-14B's AWQ checkpoint")),
    Published("qwen2.5-14b", "gptq", 9_988_581_376, _INDEX.format("Qwen2.5-14B's GPTQ-Int4 checkpoint")),
    Published("qwen2.5-32b", "awq", 19_328_804_864, _INDEX.format("Qwen2.5-32B's AWQ checkpoint")),
    Published("qwen2.5-32b", "gptq", 19_343_747_072, _INDEX.format("Qwen2.5-32B's GPTQ-Int4 checkpoint")),
    Published("gpt-oss-120b", "mxfp4", 65_248_815_744, _INDEX.format("openai/gpt-oss-120b")),
    Published("gpt-oss-20b", "mxfp4", 13_761_264_768, _INDEX.format("openai/gpt-oss-20b")),
    Published("llama-3-8b", "fp8-tensor", 8.4596 * 2**30, "vLLM's log for Meta-Llama-3-8B-Instruct-FP8, in its manual"),
    Published("llama-3-70b", "w8a8", 67.7229 * 2**30, "the log in https://github.com/vllm-project/vllm/pull/12569"),
]


def checkpoint_bytes(published):
    with target_of(published.model) as target:
        built = hub_target(target.removeprefix("hf:"), HubOptions())
    return nbytes(prepared(built, Preparation(quantize=published.method)).function.parameters())


def nbytes(tensors):
    return sum(each.numel() * each.itemsize for each in {id(each): each for each in tensors}.values())


def real_model(name, settings, dtype):
    with tempfile.TemporaryDirectory() as folder:
        model = MODELS[name]()
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, quantization_config=hf.BitsAndBytesConfig(**settings), dtype=dtype)


def our_model(name, config, dtype):
    with fake_mode():
        model = MODELS[name]().to(dtype)
    quantize(model, config)
    return model


def tensors_of(model):
    """bitsandbytes hangs its scales and tables on the weights."""
    for parameter in model.parameters():
        yield parameter
        if (state := getattr(parameter, "quant_state", None)) is not None:
            yield from (state.absmax, state.code)
            if state.nested:
                yield from (state.offset, state.state2.absmax, state.state2.code)
        if getattr(parameter, "SCB", None) is not None:
            yield parameter.SCB


def real_weights(name, settings):
    return nbytes(tensors_of(real_model(name, settings, torch.bfloat16)))


def our_weights(name, config):
    return nbytes(our_model(name, config, torch.bfloat16).parameters())


def scheme_config(scheme):
    return {"quant_method": "compressed-tensors", "config_groups": {scheme: ["Linear"]}, "ignore": IGNORED}


def real_scheme(scheme):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = MODELS["llama"]().bfloat16()
    apply_quantization_config(model, QuantizationConfig(**scheme_config(scheme)))
    for name, parameter in model.named_parameters():
        if "scale" in name:
            parameter.data.fill_(1)
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    return nbytes(model.state_dict().values())


def real_state(optimizer_name):
    import bitsandbytes

    model = MODELS["llama"]()
    optimizer = getattr(bitsandbytes.optim, optimizer_name)(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    return nbytes(each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each))


def our_state(optimizer_name):
    with fake_mode():
        model = MODELS["llama"]()
    return mt.estimate_memory(train_step(model, optimizer_name), TOKENS).at().by_kind["optimizer state"]


def real_qlora_peak(settings, checkpointing):
    import peft

    from tests.memory_oracle import real_peak

    model = real_model("llama", settings, torch.float32)
    peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    return real_peak(train_step(model, checkpointing=checkpointing), TOKENS, held=[model, *tensors_of(model)])


def our_qlora_peak(settings, checkpointing):
    model = our_model("llama", settings, torch.float32)
    with fake_mode():
        add_lora(model, 8)
    return mt.estimate_memory(train_step(model, checkpointing=checkpointing), TOKENS).at().peak


def cases():
    """By name, a function that asks the library and one that asks us."""
    found = {}
    for model in MODELS:
        for name, settings in BITSANDBYTES.items():
            found[f"weights {model} {name}"] = [partial(each, model, settings) for each in (real_weights, our_weights)]
    for scheme in SCHEMES:
        ours = partial(our_weights, "llama", scheme_config(scheme))
        found[f"weights llama {scheme}"] = [partial(real_scheme, scheme), ours]
    for name in OPTIMIZERS:
        found[f"state {name}"] = [partial(each, name) for each in (real_state, our_state)]
    for name, settings, checkpointing in [
        ("qlora", NF4, False),
        ("qlora-dq checkpointing", NF4 | dict(bnb_4bit_use_double_quant=True), True),
    ]:
        found[f"peak {name}"] = [partial(each, settings, checkpointing) for each in (real_qlora_peak, our_qlora_peak)]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for each in PUBLISHED:
        print(f"{each.model} {each.method}: {checkpoint_bytes(each) / each.nbytes - 1:+.3%} from {each.source}")
    measured = {}
    for name, (real, ours) in cases().items():
        measured[name] = real()
        print(f"{name:32} real {measured[name]:>12,}  ours {ours() - measured[name]:+,}")
    if options.record:
        versions = {each: version(each) for each in ("bitsandbytes", "compressed-tensors", "peft", "transformers")}
        RECORD.write_text(json.dumps({"versions": versions, "bytes": measured}, indent=1) + "\n")


if __name__ == "__main__":
    main()
