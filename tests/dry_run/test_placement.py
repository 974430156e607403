"""Where transformers puts a quantised model, and when it refuses."""

import pytest

from metatensor.dry_run.libraries.placement import Placement
from metatensor.symbolic import UndecidedError

# Each layer has 16,777,216 weights, which take 8 MiB in 4 bits and 1 MiB more of scales.
LOADING = """
import transformers
sizes = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=10, num_attention_heads=8, vocab_size=8)
transformers.LlamaConfig(**sizes, dtype="float16").save_pretrained("llama")
for room in "100MiB", "90MiB", "88MiB":
    print("loading in", room)
    transformers.AutoModelForCausalLM.from_pretrained(
        "llama",
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True),
        device_map="sequential",
        max_memory={0: room, "cpu": "1GiB"},
    )
"""
SPLIT = {"first": 0, "second": "cpu"}


def test_four_bit_weights_get_nine_tenths_of_the_card_and_none_of_the_host(dry_run):
    answer = dry_run(LOADING, "--gpu", "t4")
    assert answer["status"] == 1 and "does not fit the card" in answer["error"]
    assert [line for line in answer["printed"].splitlines() if line.startswith("loading in")][-1] == "loading in 88MiB"


def test_other_methods_may_use_the_host_once_they_are_quantised():
    Placement({"quant_method": "gptq"}, is_prequantized=True).validate_environment(SPLIT)
    Placement({"quant_method": "fp8"}, is_prequantized=True).validate_environment(SPLIT)
    with pytest.raises(ValueError, match="from second on"):
        Placement({"quant_method": "fp8"}, is_prequantized=False).validate_environment(SPLIT)


def test_offloading_with_bitsandbytes_is_undecided():
    placement = Placement({"load_in_8bit": True, "llm_int8_enable_fp32_cpu_offload": True}, is_prequantized=False)
    with pytest.raises(UndecidedError):
        placement.validate_environment(SPLIT)
