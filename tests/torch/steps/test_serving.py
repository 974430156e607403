"""`serve_step`, and the `kv cache` kind wherever a model keeps one.

The oracles are transformers' real cache, and what vLLM logs or has in its source.
"""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import metatensor as mt
from benchmarks.serving import LOGS, capacity, real_cache_bytes
from metatensor.hardware.cards import find_card
from metatensor.torch import decode_step, fake_mode, function, serve_step, train_step

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = mt.spec("int64[batch, seq]")
SMALL = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
GROUPED = SMALL | dict(num_key_value_heads=2)
LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=8)
LINEAR = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
CONFIGS = {
    "full": lambda: hf.LlamaConfig(**GROUPED),
    "learned positions": lambda: hf.GPT2Config(n_layer=1, n_embd=32, n_head=4, vocab_size=50, n_positions=32),
    "windows": lambda: hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=65),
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


def on_card(card, config, tensor_parallel=1, **options):
    with fake_mode():
        model = hf.AutoModelForCausalLM.from_config(config).bfloat16().cuda()
    with mt.gpu(card):
        step = serve_step(model, tensor_parallel=tensor_parallel, **options)
        return mt.estimate_memory(step, mt.spec("int64[batch, seq]@cuda"))


def named_bytes(at, name):
    return sum(tensor.nbytes for tensor in at.largest_tensors(1000) if tensor.description.endswith(f"of {name}"))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_pool_grows_as_the_models_own_cache(name):
    model = build(name)
    memory = mt.estimate_memory(serve_step(model, chunk=40), TOKENS)
    at = memory.at(batch=3, seq=5)
    assert at.by_kind["parameters"] == sum(parameter.nbytes for parameter in model.parameters())
    assert at.cache_bytes_per_token == real_cache_bytes(model, 1, 6) - real_cache_bytes(model, 1, 5)
    if name == "state space":
        assert at.by_kind["kv cache"] == 2 * real_cache_bytes(model, 3, 5)
    elif name != "hybrid":
        assert at.by_kind["kv cache"] == real_cache_bytes(model, 3, 32) * 2


def test_the_index_of_sparse_attention_counts_for_each_token():
    config = hf.DeepseekV32Config(**SMALL, **LATENT, num_key_value_heads=4, index_n_heads=2, index_head_dim=8)
    model = hf.AutoModelForCausalLM.from_config(config)
    at = mt.estimate_memory(serve_step(model, chunk=16), TOKENS).at(batch=2, seq=5)
    assert at.cache_bytes_per_token == real_cache_bytes(model, 1, 6) - real_cache_bytes(model, 1, 5)


def test_a_window_holds_the_pages_that_it_can_touch():
    memory = served("windows")
    # One layer has every position, and the other a window of 65, which can lie in two pages.
    for seq, positions in (64, 64 + 64), (65, 128 + 128), (1000, 1024 + 128):
        assert memory.at(batch=1, seq=seq).by_kind["kv cache"] == positions * LLAMA_TOKEN_BYTES // 2


def test_kinds_of_layers_are_padded_to_groups_of_one_size():
    layer_types = ["full_attention"] * 2 + ["sliding_attention"] * 3
    config = hf.Gemma2Config(**GROUPED | dict(num_hidden_layers=5), head_dim=8, layer_types=layer_types)
    at = mt.estimate_memory(serve_step(hf.AutoModelForCausalLM.from_config(config), chunk=8), TOKENS).at(
        batch=1, seq=64
    )
    assert at.by_kind["kv cache"] == 6 * 64 * LLAMA_TOKEN_BYTES // 2


@pytest.mark.parametrize(("state_dtype", "ranks", "page"), [("float32", 1, 832), (None, 1, 448), ("float32", 2, 832)])
def test_a_hybrids_page_holds_one_state(state_dtype, ranks, page):
    """The sizes are those of Qwen3.5-27B, for which vLLM logs pages of 784 positions where they grow by 16."""
    sizes = dict(hidden_size=64, intermediate_size=64, vocab_size=64, num_hidden_layers=4, mamba_ssm_dtype=state_dtype)
    config = hf.Qwen3_5TextConfig(**sizes, num_key_value_heads=4, head_dim=256, linear_num_value_heads=48)
    at = on_card("h100", config, ranks, chunk=8).at(batch=1, seq=1000)
    # One layer has pages for the positions, and each of the other three has two for its states.
    assert at.by_kind["kv cache"] == (-(-1000 // page) + 3 * 2) * page * (2 * 4 * 256 * 2) // ranks


@pytest.mark.parametrize(("card", "chunk", "sampled"), [("a100-80gb", 2048, 256), ("h100", 8192, 1024)])
def test_the_card_sets_the_defaults_and_sampling_takes_two_copies_of_the_logits(card, chunk, sampled):
    at = on_card(card, hf.LlamaConfig(**GROUPED | dict(vocab_size=32000))).at(batch=1, seq=64)
    assert any(f"chunks of {chunk:,} tokens" in sentence for sentence in at.assumptions)
    assert named_bytes(at, "logits") == sampled * 32000 * (2 + 4)
    assert "CUDA graphs" in [overhead.name for overhead in at.overheads]
    assert at.capacity == find_card(card).usable_bytes - 2**30


def test_latent_attention_has_room_to_expand_its_cache_and_the_margin_follows():
    config = hf.DeepseekV3Config(num_hidden_layers=1, vocab_size=64)
    at = on_card("h200", config).at(batch=1, seq=64)
    assert named_bytes(at, "expanded latents") == 4 * 2**30
    assert at.capacity < find_card("h200").usable_bytes - 3 * 2**30
    huge = on_card("h200", config, chunk=10**7).at(batch=1, seq=64)
    assert find_card("h200").usable_bytes // 2 <= huge.capacity < huge.total()


def test_a_scan_keeps_its_intermediate_results_to_itself():
    sizes = dict(hidden_size=64, intermediate_size=64, vocab_size=64, num_hidden_layers=4)
    config = hf.Qwen3_5TextConfig(**sizes, num_attention_heads=4, num_key_value_heads=4, head_dim=16)
    at = on_card("h100", config, chunk=1024).at(batch=1, seq=64)
    # The projections give 8,192 features for queries, keys and values, and 4,096 for the gate. The norm gives 4,096.
    assert max(at.timeline_by_kind["activations"]) < 1.1 * 1024 * (8192 + 2 * 4096) * 2


def test_ranks_split_the_vocabulary():
    config = hf.LlamaConfig(**GROUPED | dict(vocab_size=100_000))
    whole, half = (on_card("h100", config, ranks).at(batch=1, seq=64).by_kind["parameters"] for ranks in (1, 2))
    assert half == pytest.approx(whole / 2, rel=0.001)


def test_decoding_is_bound_by_bytes_and_a_prompt_by_flops():
    memory, card = on_card("h100", hf.LlamaConfig(num_hidden_layers=4, vocab_size=64)), find_card("h100")
    one, full = memory.at(batch=1, seq=4096), memory.at(batch=200, seq=4096)
    for at in one, full:
        reading = (at.by_kind["parameters"] + at.by_kind["kv cache"]) / card.bandwidth
        assert reading < at.seconds_between_tokens == at.seconds < 1.6 * reading
    computing = 2 * memory.parameter_count * 4096 / card.flops["bfloat16"]
    assert computing < one.seconds_to_first_token == full.seconds_to_first_token < 2 * computing
    small = on_card("h100", CONFIGS["full"]()).at(batch=1, seq=64)
    assert small.least_eager_seconds > 3 * small.seconds
    # More sequences than are sampled at once take turns.
    assert memory.at(batch=2048, seq=64).seconds == pytest.approx(2 * memory.at(batch=1024, seq=64).seconds)
    # Attention makes a prompt's time grow faster than its length, over several chunks too.
    assert memory.at(batch=1, seq=2**20).seconds_to_first_token > 10 * 256 * one.seconds_to_first_token


def test_a_token_reads_only_its_experts():
    config = hf.MixtralConfig(num_hidden_layers=1, vocab_size=64, num_local_experts=16, num_experts_per_tok=2)
    memory = on_card("h100", config)
    one, many = (memory.at(batch=batch, seq=64) for batch in (1, 64))
    reading = one.by_kind["parameters"] / find_card("h100").bandwidth
    assert reading / 8 < one.seconds < reading / 4
    assert reading < many.seconds


@pytest.mark.parametrize("name", ["full", "latent"])
def test_only_the_cache_and_the_ids_grow_with_the_length(name):
    memory = served(name)
    short, long = memory.at(batch=4, seq=128), memory.at(batch=4, seq=128 + 6400)
    assert long.peak - short.peak == 4 * 6400 * (short.cache_bytes_per_token + 8)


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
    log = LOGS["llama-3-8b-a6000"]
    assert capacity(log) == pytest.approx(log["tokens"] / log["seq"], rel=0.1)


@pytest.fixture
def small_card(cli):
    """Runs a command for a small Llama on a card of 3 GiB."""
    hf.LlamaConfig(**GROUPED | dict(hidden_size=512, intermediate_size=1024), dtype="bfloat16").save_pretrained(".")
    Path("card.toml").write_text('like = "rtx4090"\nusable_gib = 3\n')
    return lambda command, *flags: cli(command, "hf:.", *flags)


def test_the_command_fits_sequences_to_a_share_of_the_card(small_card):
    def fitted(*flags):
        words = "--serve", "--gpu", "card.toml", "--set", "seq=4096", "--fit", "batch", "--json"
        return json.loads(small_card("memory", *words, *flags).stdout)

    half, quarter = fitted("--card-share", "0.5"), fitted("--card-share", "0.25")
    sequence = 4096 * half["kv_cache_bytes_per_token"]
    assert sequence == 4096 * 2 * 2 * 2 * 128 * 2
    assert half["fit"]["batch"] - quarter["fit"]["batch"] == pytest.approx(3 * 2**28 / sequence, abs=3)
    assert half["throughput"]["tokens"] == pytest.approx(half["fit"]["batch"] / half["seconds"])
    text = small_card("memory", "--serve", "--gpu", "card.toml", "--set", "batch=1,seq=64").stdout
    assert "of the server's share of the card" in text
    assert "kv cache for each token: 2.00 KiB" in text
    assert "time to the first token" in text
    assert "time between tokens" in text
    assert half["seconds_to_first_token"] > 0
    assert half["seconds_between_tokens"] == half["seconds"]
    assert half["server"] == {"follows": "vLLM 0.36", "chunk": 2048, "sampled": 256, "card_share": 0.5}
    split = fitted("--tensor-parallel", "2", "--quantize", "awq", "--cache-dtype", "FP8_E5M2")
    assert 4 * split["kv_cache_bytes_per_token"] == half["kv_cache_bytes_per_token"]


@pytest.mark.parametrize("flags", [(), ("--quantize", "fp8"), ("--config", "attention_bias=true")])
def test_ranks_beyond_the_heads_of_keys_and_values_hold_one_each(small_card, flags):
    words = "--serve", "--gpu", "card.toml", "--set", "batch=2,seq=64", "--tensor-parallel", "4", "--json"
    found = json.loads(small_card("memory", *words, *flags).stdout)
    # Two layers, keys and values, one head of 128 features, bfloat16.
    assert found["by_kind"]["kv cache"] == 2 * 64 * (2 * 2 * 128 * 2)
    assert any("2 ranks hold each" in each for each in found["assumptions"])


def served_json(small_card, *flags):
    result = small_card("memory", "--serve", "--set", "batch=1,seq=64", "--json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_a_float32_checkpoint_is_served_in_16_bits(small_card):
    flags = "--config", "dtype=float32", "--gpu"
    assert "vLLM 0.36 serves this float32 model in float16" in str(served_json(small_card, *flags, "t4")["assumptions"])
    assert served_json(small_card, *flags, "l4")["kv_cache_bytes_per_token"] == 2048
    assert served_json(small_card, *flags, "l4", "--dtype", "float32")["kv_cache_bytes_per_token"] == 4096


def test_weights_stay_packed_on_older_cards_and_decode_faster(small_card):
    flags = "--gpu", "a10g", "--config", "intermediate_size=8192", "--quantize"
    dense, fp8, fbgemm, awq = (served_json(small_card, *flags, name) for name in ("none", "fp8", "fbgemm", "awq"))
    for found in fp8, fbgemm:
        assert found["by_kind"]["parameters"] == pytest.approx(dense["by_kind"]["parameters"] / 2, rel=0.02)
    assert awq["seconds"] < fp8["seconds"] < dense["seconds"]
    refused = small_card("memory", "--serve", "--gpu", "v100-16gb", "--quantize", "fp8")
    assert (refused.exit_code, "need compute capability 7.5" in refused.stderr) == (2, True)


def test_a_checkpoints_scheme_for_the_cache_is_followed(small_card):
    config = json.loads(Path("config.json").read_text())
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    Path("config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    assert served_json(small_card, "--gpu", "h100")["kv_cache_bytes_per_token"] == 1024


def test_deepseek_in_fp8_is_split_over_eight_ranks(small_card):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = dict(num_hidden_layers=2, first_k_dense_replace=1)
    hf.DeepseekV3Config(**sizes, dtype="bfloat16", quantization_config=fp8).save_pretrained(".")
    found = served_json(small_card, "--gpu", "h200", "--tensor-parallel", "8")
    assert found["kv_cache_bytes_per_token"] == 2 * 576 * 2
    assert found["by_module"]["model.layers.1.mlp.experts"] == pytest.approx(256 * 3 * 7168 * 2048 / 8, rel=0.001)
    assert {"model.layers.*.self_attn.o_proj", "model.layers.*.mlp.experts"} <= found["seconds_by_module"].keys()


def test_mxfp4_experts_are_padded_for_marlin(small_card):
    sizes = dict(num_hidden_layers=1, num_local_experts=4, vocab_size=64)
    hf.GptOssConfig(**sizes, dtype="bfloat16").save_pretrained(".")
    hopper, ampere = (
        served_json(small_card, "--gpu", card, "--quantize", "mxfp4", "--chunk", "1")["by_module"][
            "model.layers.0.mlp.experts"
        ]
        for card in ("h100", "a100-80gb")
    )
    assert ampere / hopper == pytest.approx(2944 * 3072 / 2880**2, rel=0.001)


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
    config = hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=65, layer_types=layer_types)
    memory = mt.estimate_memory(serve_step(hf.AutoModelForCausalLM.from_config(config), chunk=16), TOKENS)
    for seq in 64, 1024:
        at = memory.at(batch=3, seq=seq)
        assert at.mean_cache_bytes_per_token * 3 * seq == at.by_kind["kv cache"]
        assert f"({at.mean_cache_bytes_per_token} bytes)" in repr(at)
        assert ("until a sliding window is full" in repr(at)) == (seq > 65)
