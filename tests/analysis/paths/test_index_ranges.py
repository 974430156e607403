"""Positions that are counted from the tokens, and then continued, must fit their table."""

import pytest
import torch
import transformers
from torch import nn

import metatensor as mt
from metatensor.torch import function


class Generating(nn.Module):
    def __init__(self, new_tokens):
        super().__init__()
        config = transformers.GPT2Config(
            n_positions=24, n_embd=4, n_head=1, n_layer=1, vocab_size=8, bos_token_id=None, eos_token_id=None
        )
        self.model, self.new_tokens = transformers.GPT2LMHeadModel(config).eval(), new_tokens

    def forward(self, ids):
        return self.model.generate(ids, max_new_tokens=self.new_tokens, do_sample=False, pad_token_id=0)


def test_generating_past_the_context_is_a_constraint():
    model = Generating(new_tokens=3)
    model(torch.ones(1, 22, dtype=torch.long))
    with pytest.raises(IndexError):
        model(torch.ones(1, 23, dtype=torch.long))
    report = mt.check(model, mt.spec("int64[1, s]"))
    assert (report.verdict, [needed.text for needed in report.requirements]) == ("ok", ["s <= 22"])


def test_a_long_generation_of_fixed_size_is_followed_to_its_end():
    assert mt.check(Generating(new_tokens=20), mt.spec("int64[1, 6]")).verdict == "fault"


def test_indices_that_are_gathered_from_one_number_are_proved():
    config = transformers.BertConfig(hidden_size=4, num_attention_heads=1, num_hidden_layers=1, vocab_size=8)
    report = mt.check(transformers.BertModel(config).eval(), mt.spec("int64[b, s]"))
    assert ([needed.text for needed in report.requirements], report.assumptions) == (["s <= 512"], [])


@pytest.mark.parametrize("dtype", ["bool", "int64"])
@pytest.mark.parametrize("counted", [lambda keep: keep, lambda keep: (keep == 1).long(), lambda keep: keep != 0])
def test_a_mask_bounds_positions_whatever_it_is_called(dtype, counted):
    def model(keep):
        return torch.zeros(16, 2)[counted(keep).cumsum(-1) - 1]

    model(torch.ones(2, 16, dtype=getattr(torch, dtype)))
    with pytest.raises(IndexError):
        model(torch.ones(2, 17, dtype=getattr(torch, dtype)))
    report = mt.check(function(model), mt.spec(f"{dtype}[b, n]"))
    assert [needed.text for needed in report.requirements] == ["n <= 16"]
    assert "it is assumed that `keep`" in str(report)


@pytest.mark.parametrize(
    "indices",
    [lambda i: i * i % 8, lambda i: (i * i.flip(0)).clamp(max=7), lambda i: torch.where(i < 8, i, 0), lambda i: i & 7],
)
def test_outer_bounds_prove_indices_that_have_no_formula(indices):
    report = mt.check(function(lambda x: torch.zeros(8)[indices(torch.arange(len(x)))]), mt.spec("float32[n]"))
    assert (report.verdict, report.requirements, report.assumptions) == ("ok", [], [])


def test_a_mask_of_floats_is_told_from_other_floats_by_its_use():
    def positions(x):
        return torch.zeros(16, 2)[x.cumsum(-1).long() - 1]

    def masked(x):
        return positions(x) * x.bool()[..., None]

    reports = [mt.check(function(model), mt.spec("float32[b, n]")) for model in (positions, masked)]
    assert [[needed.text for needed in report.requirements] for report in reports] == [[], ["n <= 16"]]


def test_a_remainder_by_a_count_is_proved():
    def model(x):
        kept = x[x > 0]
        return kept[torch.arange(len(x)) % len(kept)]

    assert mt.check(function(model), mt.spec("float32[n]")).verdict == "ok"


def test_buckets_of_relative_positions_are_proved():
    config = transformers.T5Config(vocab_size=8, d_model=4, d_kv=4, d_ff=4, num_layers=1, num_heads=1)
    inputs = {"input_ids": mt.spec("int64[b, s]"), "decoder_input_ids": mt.spec("int64[b, t]")}
    report = mt.check(transformers.T5Model(config).eval(), **inputs)
    assert (report.verdict, report.requirements, report.assumptions) == ("ok", [], [])
