"""Positions that are counted from the tokens, and then continued, must fit their table."""

import pytest
import torch
import transformers
from torch import nn

import metatensor as mt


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
