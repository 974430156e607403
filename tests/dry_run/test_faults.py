"""Planted bugs are reported at their lines."""

import pytest
import torch

from tests.dry_run.loops import line_of, loop

SHORT_LAST_BATCH = "x, y = (each[: 8 if step < 5 else {}].to(device) for each in (x, y))"
# The script, the text of the line that fails, and what the error must say.
BUGS = {
    "labels on the host": (loop(batch="x = x.to(device)"), "cross_entropy", "int64[8]"),
    "inputs on the host": (loop(batch="y = y.to(device)"), "model(x)", "float32[8, 16]"),
    "the loss's shape": (loop(loss="loss = F.cross_entropy(out, y[1:])"), "cross_entropy", "int64[7]@cuda:0"),
    "a loss that is no scalar": (loop(loss="loss = F.cross_entropy(out, y, reduction='none')"), "backward", "scalar"),
    "half and float": (loop(before="model.half()"), "model(x)", "float16[512, 16]"),
    "a label out of range": (loop(loss="loss = F.cross_entropy(out, y + 1)"), "cross_entropy", "index 4"),
    "a fixed size in the last batch": (
        loop(batch=SHORT_LAST_BATCH.format(3), loss="loss = out.view(8, 4).sum()"),
        "view",
        "float32[3, 4]",
    ),
    "batch norm of one row": (loop(batch=SHORT_LAST_BATCH.format(1)), "model(x)", "more than 1 value"),
    "evaluation on the host": (loop(after="if step == 5: model.eval()(torch.ones(2, 16))"), "eval()", "float32[2, 16]"),
    "NumPy in evaluation": (loop(after="if step == 5: out.argmax(1).numpy()"), "numpy()", "moved to the CPU"),
    "a change in place": (loop(loss="out = out.exp(); out += 1; loss = out.sum()"), "backward", "inplace"),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_a_fault_at_its_line(dry_run, name):
    source, text, words = BUGS[name]
    answer = dry_run(source, "--gpu", "t4", "--steps", "6")
    assert (answer["status"], answer["file"].rpartition("/")[2], answer["line"]) == (
        1,
        "train.py",
        line_of(source, text),
    )
    assert words in answer["error"]


def test_a_loss_that_broadcasts_is_a_warning_at_its_line(dry_run):
    source = loop(loss="loss = F.mse_loss(out[:, :1], y.float())")
    (warning,) = dry_run(source)["warnings"]
    assert "broadcasting" in warning and f"train.py:{line_of(source, 'mse_loss')}" in warning


def test_an_error_on_real_data_shows_its_operands_too(dry_run):
    answer = dry_run("import torch\ntorch.stack([torch.ones(3), torch.ones(4)])")
    assert (answer["status"], answer["line"], answer["operands"]) == (1, 2, ["float32[3]", "float32[4]"])


@pytest.mark.parametrize("code", ["torch.cuda.CUDAGraph()", "torch.FloatTensor([loss])"])
def test_what_only_the_dry_run_breaks_is_undecided(dry_run, code):
    assert dry_run(loop(after=code))["status"] == 3


HANDLED = """
import sys, torch
from metatensor.dry_run.findings.models import Models
model = torch.nn.Linear(4, 4)
try:
    {}
except Exception as error:
    {}
"""


@pytest.mark.parametrize("handling", ["raise ValueError('no luck') from None", "sys.exit(1)"])
@pytest.mark.parametrize(
    ("code", "status"),
    [
        # Our bookkeeping fails in a frame that is not ours.
        ("Models._note_batch = lambda *_: [][0]; model(torch.ones(4))", 3),
        ("raise OSError('libcuda.so.1: cannot open shared object file')", 3),
        ("model(torch.ones(5))", 1),
    ],
)
def test_an_error_keeps_its_owner_when_the_script_handles_it(dry_run, code, status, handling):
    assert dry_run(HANDLED.format(code, handling), "--gpu", "t4")["status"] == status


def test_endless_recursion_of_the_scripts_own_is_a_fault(dry_run):
    assert dry_run("def again():\n    again()\nagain()")["status"] == 1


def test_a_metric_may_be_part_of_the_model(dry_run):
    before = "import torchmetrics; metric = torchmetrics.MeanMetric().to(device); model[0].metric = metric"
    assert dry_run(loop(before=before, after="metric(loss.detach())"), "--gpu", "t4")["status"] == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("is_frozen", "loading"), [(False, "load('part.pt').cuda()"), (True, "load('part.pt', map_location='cuda')")]
)
def test_a_saved_torchscript_module_runs_on_the_card(dry_run, is_frozen, loading):
    part = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))
    (torch.jit.freeze(part.eval()) if is_frozen else part).save("part.pt")
    source = loop(before=f"part = torch.jit.{loading}", loss="loss = part(out).sum()")
    assert dry_run(source, "--gpu", "t4")["status"] == 0


def test_an_error_that_a_library_turns_into_an_exit_is_shown_at_its_line(dry_run):
    library = "def run(main):\n    try: main()\n    except Exception: raise SystemExit(1)"
    source = loop(before=f"exec(compile({library!r}, os.__file__, 'exec'))") + "run(lambda: model.absent)\n"
    answer = dry_run(source, as_json=False)
    assert answer.exit_code == 1 and "AttributeError" in answer.output and "run(lambda: model.absent)" in answer.output
