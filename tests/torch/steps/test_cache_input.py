"""Decoding token by token with a traced transformers model, whose cache goes in and comes out."""

import numpy as np
import pytest
import torch
import transformers as hf

import metatensor as mt
from metatensor.torch import kv_cache
from metatensor.torch.hf.caches import cache_parameter

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
GROUPED = SMALL | {"num_key_value_heads": 2, "intermediate_size": 16}
CONFIGS = {
    "gpt2": lambda: hf.GPT2Config(**SMALL),
    "llama": lambda: hf.LlamaConfig(**GROUPED),
    "sliding": lambda: hf.MistralConfig(**GROUPED, sliding_window=4),
}
TOKENS = torch.arange(16).reshape(2, 8) * 3


def decodes_as_eager(run, model, **extra):
    key, cache, start = cache_parameter(model.forward), None, 0
    expected = model(TOKENS, **extra).logits
    for end in 3, 4, 5, 7, 8:
        result = run(TOKENS[:, start:end], **{key: cache}, **{name: mask[:, :end] for name, mask in extra.items()})
        np.testing.assert_allclose(result.logits, expected[:, start:end], atol=1e-5)
        cache, start = result[key], end


def model_of(name):
    return hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval().requires_grad_(False)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_saved_decoder_takes_the_cache_that_it_returned(name, tmp_path):
    model = model_of(name)
    report = mt.check(model, mt.spec("int64[batch, seq]"), **{cache_parameter(model.forward): kv_cache(model)})
    program = report.all_paths()
    program.save(tmp_path / "decoder.mtp")
    decodes_as_eager(program.run, model)
    decodes_as_eager(mt.load(tmp_path / "decoder.mtp").bind(model.state_dict()), model)


def test_a_mask_covers_the_cache_and_the_new_tokens():
    model, mask = model_of("gpt2"), torch.ones_like(TOKENS)
    mask[1, 1] = 0
    width = mt.Dim("past", min=0) + mt.Dim("seq")
    inputs = {
        cache_parameter(model.forward): kv_cache(model),
        "attention_mask": mt.empty(mt.Dim("batch"), width, dtype="int64"),
    }
    decodes_as_eager(mt.trace(model, mt.spec("int64[batch, seq]"), **inputs).bind(), model, attention_mask=mask)


def test_a_cache_is_empty_only_if_the_caller_says_so():
    model = model_of("gpt2")
    program = mt.trace(model, mt.spec("int64[batch, seq]"), **{cache_parameter(model.forward): kv_cache(model)})
    with pytest.raises(mt.RunError, match="no array for"):
        program.run(TOKENS)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.Linear(2, 2),
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1)),
        lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)),
    ],
)
def test_a_model_with_another_kind_of_cache_is_refused(build):
    with pytest.raises(mt.SpecError):
        kv_cache(build())
