"""From what `--quantize` was given, such as `nf4-dq` or `gptq:bits=8,group=64`, to a `quantization_config`."""

from __future__ import annotations

import re

from torch import nn

from ...symbolic import SpecError, UndecidedError
from .compressed import preset
from .weights import main_dtype, output_layers

Config = dict[str, object]
_KNOWN = "nf4, fp4, nf4-dq, int8, gptq, awq, fp8, fp8-tensor, fp8-channel, mxfp4, nvfp4, w4a16, w8a8 and none"
# Other spellings, as patterns for the start of the text with hyphens between its words.
_ALIASES = {
    "qlora": "nf4-dq",
    "(bnb|bitsandbytes)-?(8-?bit|int8)|llm[.-]?int8|8-?bit": "int8",
    "(bnb|bitsandbytes)-?fp4": "fp4",
    "(bnb|bitsandbytes)(-?(4-?bit|nf4|int4))?|4-?bit": "nf4",
    "int4|compressed-tensors$": "w4a16",
    "(fbgemm-fp8|fbgemm)": "fbgemm",
    "(finegrained-)?(fp8|float8)(-e4m3)?": "fp8",
}
_KEYS = {"group-size": "group", "groupsize": "group", "g": "group", "compute-dtype": "compute", "block-size": "block"}


class _Options:
    """The words and settings after a method's name. Each is taken once, and none may be left."""

    def __init__(self, words: list[str]) -> None:
        self.left: dict[str, str] = {}
        for word in words:
            if found := re.fullmatch(r"(\d)bits?|int(\d)|w?(\d)", word):
                word = f"bits={found[found.lastindex or 0]}"
            elif found := re.fullmatch(r"gs?(\d+)|(\d+)g", word):
                word = f"group={found[1] or found[2]}"
            key, _, value = word.partition("=")
            self.left[_KEYS.get(key, key)] = value

    def has(self, *words: str) -> bool:
        return any([self.left.pop(word, "false") not in ("false", "0") for word in words])  # noqa: C419

    def text(self, key: str, default: object) -> object:
        return self.left.pop(key, default)

    def number(self, key: str, default: int) -> int:
        value = self.left.pop(key, str(default))
        if not re.fullmatch(r"-1|[1-9]\d{0,8}", value):
            raise SpecError(f"{key} in --quantize must be a positive whole number, not {value!r}")
        return int(value)


def config_named(text: str, model: nn.Module) -> Config | None:
    """Parse `--quantize` into a config. None for `none`, which sizes a quantised model as if it were dense."""
    name, *words = _words(text)
    options = _Options(words)
    config = _config(name, options, model)
    if name != "none" and config is None:
        raise UndecidedError(f"the quantisation method {text!r} is not modelled; --quantize takes {_KNOWN}")
    if options.left:
        raise SpecError(f"--quantize {name} has no option {next(iter(options.left))!r}; see docs/quantization.md")
    return config


def _words(text: str) -> list[str]:
    text = re.sub(r"[-_:,+\s]+", "-", text.strip().lower())
    text = re.sub(r"^compressed-tensors-", "", text)
    for pattern, name in _ALIASES.items():
        if found := re.match(f"(?:{pattern})(?=-|$)", text):
            text = name + text[found.end() :]
            break
    text = re.sub(r"^(gptq|awq)(?=\d)", r"\1-", re.sub(r"double-?quant\w*", "dq", text))
    return re.findall(r"(?:group-size|block-size|compute-dtype|[^-=]+)(?:=-?[^-]*)?", text) or [""]


def _config(name: str, options: _Options, model: nn.Module) -> Config | None:
    if name in ("nf4", "fp4"):
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": name,
            "bnb_4bit_use_double_quant": options.has("dq", "double", "nested"),
            "bnb_4bit_compute_dtype": options.text("compute", main_dtype(model)),
            "bnb_4bit_quant_storage": options.text("storage", "uint8"),
        }
    if name == "int8":
        return {"quant_method": "bitsandbytes", "load_in_8bit": True}
    if name in ("gptq", "awq"):
        return {"quant_method": name, "bits": options.number("bits", 4), "group_size": options.number("group", 128)}
    if name in ("mxfp4", "fbgemm"):
        return {"quant_method": "fbgemm_fp8" if name == "fbgemm" else name}
    if name != "fp8":
        return _compressed(name, options, model)
    options.has("per")
    if options.has("channel", "dynamic"):
        return _compressed("fp8_dynamic", options, model)
    if options.has("tensor"):
        return {"quant_method": "fp8"}
    if options.left.get("block") == "":
        del options.left["block"]
    options.has("blockwise")
    return {"quant_method": "fp8", "weight_block_size": [options.number("block", 128)] * 2}


def _compressed(name: str, options: _Options, model: nn.Module) -> Config | None:
    group = preset(f"{name}_asym" if options.has("asym") else name)
    if group is None:
        return None
    weights = group["weights"]
    assert isinstance(weights, dict)
    if name.startswith("w") and "group" in options.left:
        weights.update(strategy="group", group_size=options.number("group", 128))
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group | {"targets": ["Linear"]}},
        "ignore": [*output_layers(model), r"re:.*\.(router|shared_expert_gate)$"],
    }
