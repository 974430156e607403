"""Quantised sizes against the real libraries' and against published checkpoints, and through the command."""

import json

import pytest
import transformers as hf
from transformers.integrations.fbgemm_fp8 import replace_with_fbgemm_fp8_linear
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from benchmarks import quantization as benchmark

pytestmark = pytest.mark.filterwarnings("ignore")

REAL = json.loads(benchmark.RECORD.read_text())["bytes"]
SMALL = benchmark.SMALL | dict(intermediate_size=512, num_key_value_heads=2, dtype="bfloat16")
SIZES = "--set", "batch=2,seq=16"


@pytest.mark.parametrize("name", REAL)
def test_bytes_are_those_that_the_library_gave(name):
    _, ours = benchmark.cases()[name]
    assert ours() == (pytest.approx(REAL[name], rel=0.005) if name.startswith("peak") else REAL[name])


@pytest.mark.parametrize("published", benchmark.PUBLISHED, ids=lambda each: f"{each.model} {each.method}")
def test_bytes_are_those_of_a_published_checkpoint(published):
    assert benchmark.checkpoint_bytes(published) == pytest.approx(published.nbytes, rel=0.01)


@pytest.mark.parametrize(
    ("config", "replace"),
    [(hf.FineGrainedFP8Config(), replace_with_fp8_linear), (hf.FbgemmFp8Config(), replace_with_fbgemm_fp8_linear)],
    ids=["blocks", "fbgemm"],
)
def test_fp8_bytes_are_those_of_the_layers_that_transformers_builds(config, replace, monkeypatch):
    # Building the layers looks up a kernel of fbgemm-gpu, which only their forward pass calls.
    monkeypatch.setattr("transformers.integrations.fbgemm_fp8.get_quantize_fp8_per_row", lambda: None)
    model = benchmark.MODELS["llama"]().bfloat16()
    replace(model, modules_to_not_convert=["lm_head"], quantization_config=config, pre_quantized=True)
    assert benchmark.our_weights("llama", config.to_dict()) == benchmark.nbytes(model.parameters())


@pytest.fixture
def memory(cli):
    """Runs `memory` on a small Llama with this `quantization_config`."""

    def run(*flags, config=None):
        hf.LlamaConfig(**SMALL, **({"quantization_config": config} if config else {})).save_pretrained(".")
        return cli("memory", "hf:.", *SIZES, "--json", *flags)

    return run


def kinds(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["by_kind"]


def test_the_config_and_the_flag_agree_and_the_count_of_parameters_stays(memory):
    config = {"quant_method": "gptq", "bits": 8, "group_size": 64}
    from_config, from_flag = memory(config=config), memory("--quantize", "GPTQ:bits=8,group=64")
    dense = memory("--quantize", "none", config=config)
    assert kinds(from_config)["parameters"] == kinds(from_flag)["parameters"] < kinds(dense)["parameters"]
    count = json.loads(dense.stdout)["parameters"]
    assert json.loads(from_flag.stdout)["parameters"] == count == kinds(dense)["parameters"] // 2


@pytest.mark.parametrize("method", ["nf4", "awq", "fp8"])
def test_tensor_parallelism_halves_the_packed_weights(memory, method):
    flags = "--gpu", "h100", "--quantize", method
    whole, split = (kinds(memory(*flags, *more))["parameters"] for more in ((), ("--tensor-parallel", "2")))
    assert split == pytest.approx(whole / 2, rel=0.02)


def test_qlora_trains_float32_adapters_alone_and_fsdp_shards_them_with_the_packed_weights(memory):
    flags = "--gpu", "h100", "--train", "--quantize", "nf4", "--lora", "8"
    alone, sharded = kinds(memory(*flags)), kinds(memory(*flags, "--world-size", "4"))
    # Each block has four square or nearly square layers in attention, and three in its MLP.
    adapters = 2 * 8 * (2 * (256 + 256) + 2 * (256 + 128) + 3 * (256 + 512))
    # Fused AdamW counts each tensor's steps on the card.
    counters = 4 * 28
    assert alone["optimizer state"] - counters == 2 * 4 * adapters == 4 * (sharded["optimizer state"] - counters)
    assert sharded["parameters"] == pytest.approx(alone["parameters"] / 4, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "config", "status", "message"),
    [
        ((), {"quant_method": "hqq"}, 3, "'hqq' is not modelled"),
        (("--quantize", "gguf"), None, 3, "'gguf' is not modelled"),
        ((), {"quant_method": "awq", "group_size": "many"}, 2, "group_size in quantization_config must be"),
        (("--quantize", "nf4:bits=3"), None, 2, "has no option 'bits'"),
        (("--quantize", "awq", "--train"), None, 2, "add --lora"),
    ],
)
def test_what_cannot_be_sized_is_named(memory, flags, config, status, message):
    result = memory(*flags, config=config)
    assert (result.exit_code, message in result.output) == (status, True)
