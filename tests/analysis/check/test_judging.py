"""Verdicts and their messages."""

import contextlib

import pytest
import torch
import transformers
import transformers as hf
from torch import nn

import metatensor as mt
from metatensor.runtime.locations import location_of_error
from metatensor.torch import function

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = mt.spec("int64[batch, seq]")
TINY = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TINY)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TINY, max_position_embeddings=16)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=4, n_positions=16)),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Sequential(nn.Linear(256, 120))

    def forward(self, x):
        x = x.flatten(1)
        return self.classifier(x)


@pytest.mark.parametrize("has_gradients", [True, False])
def test_an_error_reads_in_the_users_terms(has_gradients):
    with torch.set_grad_enabled(has_gradients):
        (finding,) = mt.check(Net(), mt.spec("float32[batch, 16, 5, 5]")).errors
    first, place, given, weight = str(finding).splitlines()
    assert first == "ShapeError: linear: the input has 400 features, the weight expects 256"
    assert place.startswith("  in classifier.0 (Linear), ") and place.endswith("return self.classifier(x)")
    assert "float32[batch, 400]" in given and "400 = 16*5*5, from flatten at" in given
    assert weight.split() == ["weight", "float32[120,", "256]"]


def test_a_report_says_each_thing_once():
    text = str(mt.check(nn.Sequential(nn.Conv2d(3, 4, 5)), mt.spec("float32[batch, 3, h, w]")))
    assert (text.count("needs"), text.count("in 0 (Conv2d)"), text.count("ShapeError")) == (2, 2, 1)


def test_fixed_sizes_get_no_verdict_on_all_sizes():
    assert "ok: works on these inputs" in str(mt.check(Net(), mt.spec("float32[1, 256]")))
    assert "fault: the model fails on these inputs" in str(mt.check(Net(), mt.spec("float32[1, 400]")))


def replace(path, module):
    return lambda model: model.set_submodule(path, module)


def alter(path, change):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda _, __, output: change(output))


def assign(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, value)


LLAMA, BERT, GPT2 = "model.layers.1.", "bert.encoder.layer.1.", "transformer.h.1."
BUGS = {
    "wrong features": ("llama", replace(LLAMA + "mlp.down_proj", nn.Linear(31, 16))),
    "gate and up differ": ("llama", replace(LLAMA + "mlp.gate_proj", nn.Linear(16, 30))),
    "wrong residual width": ("bert", replace(BERT + "output.dense", nn.Linear(32, 15))),
    "wrong norm width": ("gpt2", replace(GPT2 + "ln_2", nn.LayerNorm(12))),
    "wrong embedding width": ("bert", replace("bert.embeddings.token_type_embeddings", nn.Embedding(2, 8))),
    "missing permute": ("bert", replace(BERT + "intermediate.dense", nn.Conv1d(16, 32, 1))),
    "stray transpose": ("llama", alter(LLAMA + "input_layernorm", lambda x: x.transpose(1, 2))),
    "view after transpose": ("gpt2", alter(GPT2 + "ln_1", lambda x: x.transpose(0, 2).view(-1))),
    "view after slice": ("llama", alter(LLAMA + "mlp", lambda x: x[..., :8].view(-1))),
    "heads do not divide": ("llama", assign(LLAMA + "self_attn", "head_dim", 5)),
    "wrong head size": ("bert", assign(BERT + "attention.self", "attention_head_size", 3)),
    "wrong split": ("gpt2", assign(GPT2 + "attn", "split_size", 12)),
    "half weights": ("llama", lambda model: model.get_submodule(LLAMA + "mlp.up_proj").half()),
    "double activations": ("bert", alter("bert.embeddings", lambda x: x.double())),
    "integer activations": ("gpt2", alter(GPT2 + "attn.c_attn", lambda x: x.long())),
    "device mix": ("llama", alter(LLAMA + "mlp", lambda x: x + torch.ones(16, device="meta"))),
    "only at batch 1": ("bert", alter("bert.embeddings.dropout", lambda x: x.squeeze(0).permute(0, 1, 2))),
    "only at length 1": ("llama", alter(LLAMA + "mlp", lambda x: x + x[:, 1:2].amax(1, keepdim=True))),
    "past the positions": ("gpt2", lambda model: None),
    "past a fixed mask": ("llama", alter(LLAMA + "mlp", lambda x: x * torch.ones(12, 1)[: x.shape[1]])),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_reported_where_eager_fails(bug):
    name, plant = BUGS[bug]
    model = MODELS[name]().eval()
    plant(model)
    report = mt.check(model, mt.empty((mt.Dim("batch", max=8), mt.Dim("seq", max=20)), dtype="int64"))
    assert report.verdict == "fault"
    finding = report.errors[0]
    with pytest.raises(Exception) as eager:
        model(torch.zeros(finding.sizes["batch"], finding.sizes["seq"], dtype=torch.int64))
    assert location_of_error(eager.value).position == finding.place.position


def test_constraints_are_a_fault_only_against_declared_sizes():
    model = MODELS["gpt2"]().eval()
    assert [each.text for each in mt.check(model, TOKENS).requirements] == ["seq <= 16"]
    assert [mt.check(model, mt.empty((2, mt.Dim("seq", max=most)), dtype="int64")).verdict for most in (16, 17)] == [
        "ok",
        "fault",
    ]


def saved(report, folder):
    report.all_paths().save(folder / "saved.mtp")
    return folder / "saved.mtp"


def test_a_pinned_size_is_undecided_unless_every_value_is_traced(tmp_path):
    def loop(x):
        return {row: x[row] for row in range(x.shape[0])} and x[2]

    report = mt.check(loop, mt.spec("float32[n]"))
    assert (report.verdict, report.ok, report.holds(n=1000)) == ("undecided", False, True)
    assert mt.check(mt.load(saved(report, tmp_path))).holds(n=1000) is None
    bounded = mt.check(loop, mt.empty(mt.Dim("n", min=3, max=9)))
    assert bounded.ok and all(bounded.holds(n=n) for n in range(3, 10))


def test_the_budget_of_paths_is_stated():
    with mt.limits(paths=3):
        report = mt.check(lambda x: [bool(x.shape[0] > edge) for edge in range(2, 12)], mt.spec("float32[n]"))
    assert report.verdict == "undecided" and "the limit of 3 paths" in str(report)


def test_both_sides_of_a_branch_on_values_are_checked():
    def rare_bug(x):
        return x @ torch.ones(5, 5) if x.isnan().any() else x

    def validates(x):
        if x.isnan().any():
            raise ValueError("bad data")
        return x

    assert "inner sizes differ" in str(mt.check(function(rare_bug), mt.spec("float32[n, 4]")).errors[0])
    report = mt.check(function(validates), mt.spec("float32[n, 4]"))
    assert report.ok and report.holds(n=3) and len(report.value_branches) == 1


@pytest.mark.parametrize(("kind", "names"), [("Roberta", ["input_ids"]), ("OPT", ["input_ids", "attention_mask"])])
def test_positions_that_count_tokens_are_bounded_for_inputs_without_padding(kind, names):
    sizes = dict(vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=12)
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes)).eval()
    report = mt.check(model, **{name: mt.spec("i64[batch, seq]") for name in names})
    for seq in range(8, 16):
        inputs = {"input_ids": torch.full((2, seq), 7), "attention_mask": torch.ones(2, seq, dtype=torch.int64)}
        with contextlib.nullcontext() if report.holds(batch=2, seq=seq) else pytest.raises((IndexError, RuntimeError)):
            model(**{name: inputs[name] for name in names})


def test_an_example_is_given_only_if_a_trace_works_there():
    def pinned_and_folded(x, y):
        assert {x.shape[0], y.shape[0]}
        return x.view(-1, 3)

    report = mt.check(function(pinned_and_folded), mt.spec("float32[h]"), mt.spec("float32[s]"))
    examples = [sizes for needed in report.requirements for sizes in needed.nearest]
    assert examples
    assert all(sizes["h"] % 3 == 0 for sizes in examples)


def test_allowing_an_empty_size_declares_only_that():
    def continued(cache, x):
        return torch.zeros(16, 2)[torch.arange(cache.shape[0], cache.shape[0] + x.shape[0])]

    past = mt.empty(mt.Dim("past", min=0))
    report = mt.check(function(continued), past, mt.spec("float32[s]"))
    assert (report.verdict, report.holds(past=0, s=16), report.holds(past=1, s=16)) == ("ok", True, False)
    assert mt.check(function(lambda cache: cache.max()), past).errors[0].sizes == {"past": 0}


def test_indices_that_were_only_sampled_are_undecided():
    def fails_at_101(x):
        positions = torch.arange(x.shape[0])
        return torch.zeros(8)[(positions * positions.flip(0) == 2500).long() * 9]

    report = mt.check(function(fails_at_101), mt.spec("float32[n]"))
    assert report.verdict == "undecided" and "not proved" in str(report).split("\n\n")[1]
    verdicts = [mt.check(function(fails_at_101), mt.empty(mt.Dim("n", max=most))).verdict for most in (100, 200)]
    assert verdicts == ["ok", "fault"]
    assert (report.holds(n=100), report.holds(n=101)) == (True, False)
