"""`plan`: each of its rows is what `memory` gives for the row's flags."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers as hf

import metatensor as mt
from metatensor.workloads import plan
from metatensor.workloads.plans import search, trials

pytestmark = pytest.mark.filterwarnings("ignore")
STEP = "--train", "--set", "batch=16,seq=2048"


def llama(width, layers=1):
    """Few layers, so that a trace is quick, but wide ones."""
    config = hf.LlamaConfig(
        hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_attention_heads=width // 128
    )
    config.save_pretrained(".")
    return "hf:."


def planned(cli, *words):
    result = cli("plan", *words, "--json")
    return result.exit_code, json.loads(result.stdout)


def assert_reproduced(cli, target, options):
    assert options
    for option in options:
        result = cli("memory", target, *option["flags"], "--json", "--no-cache")
        found = json.loads(result.stdout)
        assert (result.exit_code, found["fits"]) == (0, True), option["flags"]
        assert found["cuda"]["total"] == option["total"]
        assert found["seconds"] == pytest.approx(option["seconds"])


def test_each_row_of_a_training_plan_fits(cli):
    target = llama(4096)
    assert cli("memory", target, *STEP, "--gpu", "rtx4090").exit_code == 1
    status, found = planned(cli, target, *STEP, "--gpu", "rtx4090")
    assert (status, found["fits"], found["asked"]["fits"]) == (0, True, False)
    assert_reproduced(cli, target, found["options"])
    same = [each["seconds"] for each in found["options"] if not each["alters"]]
    assert same and same == sorted(same) == [each["seconds"] for each in found["options"][: len(same)]]
    marked = {change for each in found["options"] for change in each["alters"]}
    assert marked == {"pure bfloat16", "8-bit optimizer", "LoRA 16", "QLoRA 16"}


def test_tasks_that_run_on_copies_give_the_same_plan(cli, monkeypatch):
    """A worker gets the tasks as a pickle, takes them from the end, and sends the results as a pickle."""

    def copied(item):
        return pickle.loads(pickle.dumps(item))

    words = llama(1024), "--train", "--set", "batch=64,seq=8192", "--gpu", "t4", "--dtype", "bfloat16", "--fused-loss"
    expected = planned(cli, *words)
    monkeypatch.setattr(trials, "run_all", lambda tasks, _: copied([task() for task in copied(tasks)[::-1]][::-1]))
    monkeypatch.setattr(search, "kept_answer", lambda question: None)
    assert planned(cli, *words) == expected and len(expected[1]["options"]) > 1


def test_each_row_of_an_inference_plan_fits(cli):
    target = llama(16384, layers=2)
    _, found = planned(cli, target, "--set", "batch=1,seq=64", "--gpu", "rtx4090")
    assert_reproduced(cli, target, found["options"])
    assert any(each["cards"] > 1 and not each["alters"] for each in found["options"])


def test_without_a_card_it_lists_the_cards_that_do(cli):
    target = llama(4096)
    _, found = planned(cli, target, *STEP)
    cards = {each["gpu"] for each in found["options"]}
    assert "h100" in cards and "t4" not in cards
    assert_reproduced(cli, target, found["options"][:3])


def test_where_nothing_fits_it_says_the_least(cli):
    target = llama(1024)
    Path("tiny.toml").write_text('like = "rtx4090"\nusable_gib = 0.6\n')
    status, found = planned(cli, target, *STEP, "--gpu", "tiny.toml", "--dtype", "bfloat16", "--optimizer", "sgd")
    assert (status, found["fits"]) == (1, False)
    assert found["least"]["capacity"] < found["least"]["total"] < found["asked"]["total"] / 8
    assert json.loads(cli("memory", target, *found["least"]["flags"], "--json").stdout)["fits"] is False


def test_a_module_is_planned_and_stays_as_it_is():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(8, 2**16), torch.nn.BatchNorm1d(2**16), torch.nn.Linear(2**16, 8))
    found = plan(model, "float32[batch, 8]", sizes={"batch": 2**15}, gpu="t4", train=True)
    assert all(each.dtype is torch.float32 and each.is_meta and each.requires_grad for each in model.parameters())
    smaller = [each for each in found.options if "--accumulation" in each.flags]
    # Batch norm sees fewer rows, so that is another result.
    assert smaller and all(each.alters for each in smaller)


def test_the_page_has_a_point_for_each_row_and_escapes_the_target(cli):
    Path("<b>.py").write_text("import torch\nnet = torch.nn.Linear(8, 2**16)\n")
    words = "<b>.py:net", "--input", "float32[batch,8]", "--train", "--set", "batch=32768", "--gpu", "t4"
    _, found = planned(cli, *words, "--html", "plan.html")
    page = Path("plan.html").read_text()
    assert page.count("<circle") == len(found["options"]) > 0 and "<b>.py" not in page


def test_a_wrong_option_is_named():
    with pytest.raises(mt.SpecError, match="no option 'trian'"):
        plan(torch.nn.Linear(2, 2), "float32[batch, 2]", trian=True)


def test_a_fused_loss_and_offloaded_activations_make_a_long_sequence_fit(cli):
    Path("net.py").write_text(DEEP)
    words = "--input", "int64[1,seq]", "--train", "--dtype", "bfloat16", "--optimizer", "sgd", "--gpu", "t4"
    _, found = planned(cli, "net.py:Deep", *words, "--set", "seq=524288")
    changes = [option["changes"] for option in found["options"] if not option["alters"]]
    assert changes and all({"fused loss", "offloaded activations"} <= set(row) for row in changes)
    assert found["options"][0]["host"] > 8 << 30
    assert_reproduced(cli, "net.py:Deep", found["options"][:1])


DEEP = """
from torch import nn

class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8192, 1024), nn.Linear(1024, 8192)
        self.blocks = nn.Sequential(*[nn.LayerNorm(1024) for _ in range(32)])

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.blocks(self.embed(tokens))).flatten(0, 1), tokens.flatten())
"""


def test_logits_that_cannot_be_fused_are_named_as_what_holds_the_peak(cli):
    Path("net.py").write_text(DEEP.replace(".flatten(0, 1)", ".flatten(0, 1).relu()").replace("range(32)", "range(1)"))
    words = "--input", "int64[1,seq]", "--train", "--dtype", "bfloat16", "--optimizer", "sgd", "--gpu", "t4"
    status, found = planned(cli, "net.py:Deep", *words, "--set", "seq=1048576")
    assert status == 1 and "of logits" in found["holders"][1] and "needs them for relu" in str(found["assumptions"])


class Pointwise(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(8):
            x = x.sin()
        return x


def test_compiling_is_tried_where_the_step_nearly_fits():
    found = plan(Pointwise(8, 1024), "float32[1, n, 8]", sizes={"n": 2**19 + 2**18}, gpu="t4", train=True)
    assert any("compile" in option.changes and "--compile" in option.flags for option in found.options)
