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


@pytest.mark.parametrize("length", [100, mt.Dim("n", max=100)])
@pytest.mark.parametrize("counted", [lambda starts: starts, lambda starts: starts != 0])
def test_counted_flags_are_no_fault_unless_the_count_is_masked_with_them(counted, length):
    def segments(starts):
        return torch.zeros(16, 2)[counted(starts).cumsum(-1)]

    def positions(mask):
        return torch.zeros(16, 2)[counted(mask).cumsum(-1) * counted(mask)]

    segments((torch.arange(100) % 10 == 0).long())
    flags = mt.empty(length, dtype="int64")
    report = mt.check(function(segments), flags)
    assert report.verdict == "undecided" and "if `starts`" in report.undecided[0].reason
    assert report.holds(**({} if isinstance(length, int) else {"n": 100})) is None
    assert mt.check(function(positions), flags).verdict == "fault"


@pytest.mark.parametrize(("name", "longest"), [("OPT", 24), ("Roberta", 22)])
def test_positions_that_are_counted_from_a_padding_mask_must_fit(name, longest):
    sizes = dict(hidden_size=4, num_attention_heads=1, num_hidden_layers=1, vocab_size=8, max_position_embeddings=24)
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**sizes)).eval()

    def checked(shape):
        return mt.check(model, input_ids=mt.spec(f"int64[{shape}]"), attention_mask=mt.spec(f"int64[{shape}]"))

    assert [needed.text for needed in checked("2, s").requirements] == [f"s <= {longest}"]
    assert checked(f"2, {longest + 1}").verdict == "fault"


@pytest.mark.parametrize(
    "filled", [lambda ids: nn.functional.pad(ids, (0, 3)), lambda ids: torch.cat([ids, ids.new_zeros(len(ids), 3)], -1)]
)
def test_padding_that_the_model_adds_is_not_counted(filled):
    def model(ids):
        mask = (filled(ids) != 0).long()
        return torch.zeros(16, 2)[mask.cumsum(-1) * mask]

    model(torch.ones(2, 15, dtype=torch.long))
    with pytest.raises(IndexError):
        model(torch.ones(2, 16, dtype=torch.long))
    report = mt.check(function(model), mt.spec("int64[b, n]"))
    assert (report.verdict, [needed.text for needed in report.requirements]) == ("ok", ["n <= 15"])


def test_a_branch_on_an_attention_mask_is_proved_after_a_write_to_a_part_of_it():
    def model(x):
        keep = nn.functional.pad(torch.ones(len(x)), (0, 3))
        bias = ((1 - keep) * torch.finfo(torch.float32).min).repeat(2, 1)[0]
        bias[keep == 2] = 1.0
        return x.view(7, -1) if (bias > 0).any() else x

    report = mt.check(function(model), mt.spec("float32[n]"))
    assert (report.verdict, report.requirements) == ("ok", [])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[tuple(torch.triu_indices(len(x), len(x), 1))],
        lambda x: x[torch.linspace(0, len(x) - 1, 4).long()],
        lambda x: x[(torch.arange(len(x)) * max(len(x) / x.shape[1], 1.0)).long()],
        lambda x: x[~torch.eye(len(x), dtype=torch.bool)].view(len(x), len(x) - 1),
        lambda x: x[torch.eye(len(x)).bool()] + x[0],
    ],
)
def test_indices_into_a_square_are_proved(model):
    for side in 1, 2, 7:
        model(torch.ones(side, side))
    report = mt.check(function(model), mt.spec("float32[n, n]"))
    assert (report.verdict, report.requirements) == ("ok", [])
