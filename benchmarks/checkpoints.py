"""The hyperparameters of published models, for the benchmarks of quantisation and serving."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path


def _decoder(model_type, layers, hidden, feed_forward, heads, key_heads, vocabulary, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": feed_forward,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    } | others


_LATENT = dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
_GPT_OSS = dict(head_dim=64, sliding_window=128, num_experts_per_tok=4)
CONFIGS = {
    "llama-2-7b": _decoder("llama", 32, 4096, 11008, 32, 32, 32000),
    "llama-2-70b": _decoder("llama", 80, 8192, 28672, 64, 8, 32000),
    "llama-3-8b": _decoder("llama", 32, 4096, 14336, 32, 8, 128256),
    "llama-3-70b": _decoder("llama", 80, 8192, 28672, 64, 8, 128256),
    "mistral-7b": _decoder("mistral", 32, 4096, 14336, 32, 8, 32000, sliding_window=4096),
    "qwen1.5-7b": _decoder("qwen2", 32, 4096, 11008, 32, 32, 151936),
    "llama-3.2-3b": _decoder("llama", 28, 3072, 8192, 24, 8, 128256, tie_word_embeddings=True),
    "gemma-2-2b": _decoder("gemma2", 26, 2304, 9216, 8, 4, 256000, head_dim=256, tie_word_embeddings=True),
    "qwen2.5-1.5b": _decoder("qwen2", 28, 1536, 8960, 12, 2, 151936, tie_word_embeddings=True),
    "qwen2.5-7b": _decoder("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "qwen2.5-14b": _decoder("qwen2", 48, 5120, 13824, 40, 8, 152064),
    "qwen2.5-32b": _decoder("qwen2", 64, 5120, 27648, 40, 8, 152064),
    "qwen3-8b": _decoder("qwen3", 36, 4096, 12288, 32, 8, 151936, head_dim=128),
    "qwen3-235b": _decoder("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, head_dim=128)
    | dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536),
    "starcoder2-3b": _decoder("starcoder2", 30, 3072, 12288, 24, 2, 49152, sliding_window=4096)
    | dict(tie_word_embeddings=True),
    "deepseek-v2-lite": _decoder("deepseek_v2", 27, 2048, 10944, 16, 16, 102400, q_lora_rank=None, **_LATENT)
    | dict(n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6)
    | dict(moe_intermediate_size=1408, first_k_dense_replace=1),
    "gpt-oss-20b": _decoder("gpt_oss", 24, 2880, 2880, 64, 8, 201088, num_local_experts=32, **_GPT_OSS),
    "gpt-oss-120b": _decoder("gpt_oss", 36, 2880, 2880, 64, 8, 201088, num_local_experts=128, **_GPT_OSS),
}
CONFIGS["qwen2.5-vl-7b"] = {
    "model_type": "qwen2_5_vl",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": CONFIGS["qwen2.5-7b"]
    | dict(model_type="qwen2_5_vl_text", max_position_embeddings=128000)
    | dict(rope_parameters={"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}),
    "vision_config": dict(hidden_size=1280, intermediate_size=3420, out_hidden_size=3584),
}
CONFIGS["qwen3.5-27b"] = {
    "model_type": "qwen3_5",
    "dtype": "bfloat16",
    "text_config": _decoder("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, head_dim=256, linear_num_value_heads=48)
    | dict(mamba_ssm_dtype="float32", max_position_embeddings=262144),
    "vision_config": dict(out_hidden_size=5120),
}


@contextmanager
def target_of(model, **changes):
    """An `hf:` target for one of the models, with some of its config changed."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[model] | changes))
        yield f"hf:{folder}"
