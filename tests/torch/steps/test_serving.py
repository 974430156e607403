"""`serve_step`, and the `kv cache` kind wherever a model keeps one. The oracle is transformers' real cache."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import metatensor as mt
from benchmarks.serving import LOGS, capacity, real_cache_bytes
from metatensor.torch import decode_step, function, serve_step, train_step

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = mt.spec("int64[batch, seq]")
SMALL = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
GROUPED = SMALL | dict(num_key_value_heads=2)
LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=8)
LINEAR = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
CONFIGS = {
    "full": lambda: hf.LlamaConfig(**GROUPED),
    "learned positions": lambda: hf.GPT2Config(n_layer=1, n_embd=32, n_head=4, vocab_size=50, n_positions=32),
    "windows": lambda: hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=8),
    "latent": lambda: hf.DeepseekV3Config(**SMALL, **LATENT, num_key_value_heads=4, first_k_dense_replace=2),
    "state space": lambda: hf.MambaConfig(hidden_size=16, num_hidden_layers=1, vocab_size=50),
    "hybrid": lambda: hf.Qwen3_5TextConfig(**GROUPED, **LINEAR, layer_types=["linear_attention", "full_attention"]),
}
# Two layers, keys and values, two heads of eight features, float32.
LLAMA_TOKEN_BYTES = 2 * 2 * 2 * 8 * 4


def build(name):
    return hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()


def served(name, **options):
    return mt.estimate_memory(serve_step(build(name), **{"chunk": 16} | options), TOKENS)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_pool_has_the_bytes_of_the_models_own_cache(name):
    model = build(name)
    memory = mt.estimate_memory(serve_step(model, chunk=40), TOKENS)
    for batch, seq in (3, 5), (2, 20):
        at = memory.at(batch=batch, seq=seq)
        assert at.by_kind["kv cache"] == real_cache_bytes(model, batch, seq)
        assert at.by_kind["parameters"] == sum(each.nbytes for each in model.parameters())
    assert at.cache_bytes_per_token == real_cache_bytes(model, 1, 6) - real_cache_bytes(model, 1, 5)


@pytest.mark.parametrize("name", ["full", "latent"])
def test_only_the_cache_and_the_ids_grow_with_the_length(name):
    memory = served(name)
    short, long = memory.at(batch=4, seq=100), memory.at(batch=4, seq=10_100)
    assert long.peak - short.peak == 4 * 10_000 * (short.cache_bytes_per_token + 8)


def test_a_chunk_takes_memory_and_a_narrow_cache_saves_it():
    sizes = dict(batch=2, seq=64)
    plain, chunked, narrow = (
        served("full", **each).at(**sizes) for each in ({}, {"chunk": 8192}, {"cache_dtype": "fp8"})
    )
    assert chunked.by_kind["activations"] > 8192 * SMALL["intermediate_size"] * 4 > plain.by_kind["activations"]
    assert 4 * narrow.by_kind["kv cache"] == plain.by_kind["kv cache"] == 2 * 64 * LLAMA_TOKEN_BYTES


@pytest.mark.parametrize(("step", "cached"), [(serve_step, 29), (decode_step, 30)])
def test_flops_are_those_of_one_real_decoding_step(step, cached):
    model, tokens = build("full"), torch.ones(3, 30, dtype=torch.int64)
    at = mt.estimate_memory(step(model), TOKENS).at(batch=3, seq=30)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        cache = model(tokens[:, :cached], use_cache=True).past_key_values
        with FlopCounterMode(display=False) as counter:
            model(tokens[:, :1], past_key_values=cache)
    assert at.flops == pytest.approx(counter.get_total_flops(), rel=0.001)


def test_decoding_and_generating_have_a_cache_and_training_has_none():
    model = build("full")
    for step in decode_step(model), function(lambda ids: model.generate(ids, max_new_tokens=2)):
        at = mt.estimate_memory(step, mt.spec("int64[2, 400]")).at()
        assert at.cache_bytes_per_token == LLAMA_TOKEN_BYTES
        assert max(at.timeline_by_kind["kv cache"]) >= 2 * 400 * LLAMA_TOKEN_BYTES
    trained = mt.estimate_memory(train_step(model), TOKENS).at(batch=2, seq=400)
    assert (trained.by_kind["kv cache"], trained.cache_bytes_per_token) == (0, None)


def test_serving_leaves_the_model_alone_and_cannot_be_run():
    config = hf.MixtralConfig(**GROUPED, num_local_experts=2)
    model = hf.AutoModelForCausalLM.from_config(config)
    before = model.config._experts_implementation
    program = mt.estimate_memory(serve_step(model, chunk=4), TOKENS).program
    assert model.config._experts_implementation == before
    with pytest.raises(mt.MetaTensorError, match="computes no real values"):
        program.run(torch.ones(2, 8, dtype=torch.int64))


def test_capacity_is_that_which_vllm_logged():
    log = LOGS["llama-3-8b-rtx3090-20k"]
    assert capacity(log) == pytest.approx(log["tokens"] / log["seq"], rel=0.1)


@pytest.fixture
def small_card(cli):
    """Runs a command for a small Llama on a card of 2 GiB."""
    hf.LlamaConfig(**GROUPED | dict(hidden_size=512, intermediate_size=1024), dtype="bfloat16").save_pretrained(".")
    Path("card.toml").write_text('like = "rtx4090"\nusable_gib = 2\n')
    return lambda command, *flags: cli(command, "hf:.", *flags)


def test_the_command_fits_sequences_to_a_share_of_the_card(small_card):
    def fitted(*flags):
        words = "--serve", "--gpu", "card.toml", "--set", "seq=4096", "--fit", "batch", "--json"
        return json.loads(small_card("memory", *words, *flags).stdout)

    half, quarter = fitted("--card-share", "0.5"), fitted("--card-share", "0.25")
    sequence = 4096 * half["kv_cache_bytes_per_token"]
    assert sequence == 4096 * 2 * 2 * 2 * 128 * 2
    assert half["fit"]["batch"] - quarter["fit"]["batch"] == pytest.approx(2**29 / sequence, abs=3)
    assert half["throughput"]["tokens"] == pytest.approx(half["fit"]["batch"] / half["seconds"])
    text = small_card("memory", "--serve", "--gpu", "card.toml", "--set", "batch=1,seq=64").stdout
    assert "of the server's share of the card" in text
    assert "kv cache for each token: 2.00 KiB" in text
    split = fitted("--tensor-parallel", "2", "--quantize", "awq", "--cache-dtype", "FP8_E5M2")
    assert 4 * split["kv_cache_bytes_per_token"] == half["kv_cache_bytes_per_token"]


@pytest.mark.parametrize("flags", [(), ("--quantize", "fp8"), ("--config", "attention_bias=true")])
def test_ranks_beyond_the_heads_of_keys_and_values_hold_one_each(small_card, flags):
    words = "--serve", "--gpu", "card.toml", "--set", "batch=2,seq=64", "--tensor-parallel", "4", "--json"
    found = json.loads(small_card("memory", *words, *flags).stdout)
    # Two layers, keys and values, one head of 128 features, bfloat16.
    assert found["by_kind"]["kv cache"] == 2 * 64 * (2 * 2 * 128 * 2)
    assert any("2 ranks hold each" in each for each in found["assumptions"])


def test_serving_gives_no_verdict_on_lengths(small_card):
    result = small_card("check", "--serve")
    assert (result.exit_code, "--serve goes with memory and plan" in result.stderr) == (2, True)


def test_each_row_of_a_serving_plan_fits_by_its_flags(small_card):
    plan = json.loads(
        small_card("plan", "--serve", "--gpu", "card.toml", "--set", "batch=8,seq=131072", "--json").stdout
    )
    changes = [each["changes"] for each in plan["options"]]
    assert ["fp8 cache"] in changes
    assert ["tensor parallel"] in changes
    assert any(each[0].startswith("batch=") for each in changes)
    for option in plan["options"]:
        found = json.loads(small_card("memory", *option["flags"], "--json").stdout)
        assert (found["fits"], found["cuda"]["total"]) == (True, option["total"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chunk 5", "--chunk goes with --serve"),
        ("--serve --train", "choose either --train or --serve"),
        ("--serve --cache-dtype int64", "a cache cannot be of 'int64'"),
        ("--serve --card-share 90", "is not in the range"),
        ("--serve --card-share nan", "above 0 and at most 1"),
    ],
)
def test_a_wrong_flag_is_named(small_card, flags, message):
    result = small_card("memory", *flags.split())
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_what_is_no_decoder_is_refused():
    encoder = hf.BertModel(hf.BertConfig(**SMALL))
    both = hf.T5ForConditionalGeneration(hf.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=50))
    for model, message in (torch.nn.Linear(2, 2), "no transformers model"), (both, "encoder"), (encoder, "BertModel"):
        with pytest.raises(mt.SpecError, match=message):
            serve_step(model)


@pytest.mark.parametrize("layer_types", [["sliding_attention", "full_attention"], ["sliding_attention"] * 2])
def test_the_bytes_for_each_token_follow_the_windows(layer_types):
    config = hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=8, layer_types=layer_types)
    memory = mt.estimate_memory(serve_step(hf.AutoModelForCausalLM.from_config(config), chunk=16), TOKENS)
    for seq in 4, 64:
        at = memory.at(batch=3, seq=seq)
        assert at.mean_cache_bytes_per_token * 3 * seq == at.by_kind["kv cache"]
        assert f"({at.mean_cache_bytes_per_token} bytes)" in repr(at)
        assert ("until a sliding window is full" in repr(at)) == (seq > 8)
