"""The commands, as a user types them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore")
MLP = "net.py:mlp", "--input", "float32[batch,8]", "--input"
MODELS = """
import torch
def make(): return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Flatten(0), torch.nn.Unflatten(0, (8, -1)))
class Needy(torch.nn.Module):
    def __init__(self, width): ...
def loop(x):
    print("noise")
    return [torch.relu(row) for row in x]
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "net.py").write_text("def mlp(x, w): return (x @ w).relu().sum(dim=1)\n")
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "broken.py").write_text("import no_such_library\n")


def test_check_prints_the_output_or_the_fault(cli):
    fine, fault = cli("check", *MLP, "float32[8,4]"), cli("check", *MLP, "float32[9,4]")
    assert (fine.exit_code, fault.exit_code) == (0, 1)
    assert "float32[batch]" in fine.output
    assert all(part in fault.output for part in ("matmul", "float32[batch, 8]", "float32[9, 4]", "net.py:1"))


def test_memory_answers_for_any_size(cli):
    result = cli("memory", *MLP, "float32[8,4]", "--set", "batch=1000000000000", "--json")
    assert json.loads(result.stdout)["peak"] == 4 * (10**12 * (8 + 4 + 4) + 32)


def test_fit_and_budget_set_the_status(cli):
    fitting = cli("memory", *MLP, "float32[8,4]", "--fit", "batch", "--budget", "6528", "--json")
    assert (fitting.exit_code, json.loads(fitting.stdout)["fit"]) == (0, {"batch": 100})
    assert cli("memory", *MLP, "float32[8,4]", "--set", "batch=101", "--budget", "6528").exit_code == 1


@pytest.mark.parametrize(("budget", "warns"), [("1MiB", True), ("1GiB", False)])
def test_a_budget_that_the_card_would_exceed_says_so(cli, budget, warns):
    result = cli("memory", *MLP, "float32[8,4]", "--device", "cuda", "--set", "batch=2", "--budget", budget)
    assert (result.exit_code, "live tensors only" in result.stdout) == (0, warns)


@pytest.mark.parametrize(("batch", "status", "answer"), [(10**8, 0, "fits in"), (10**9, 1, "does not fit in")])
def test_the_answer_comes_first_and_then_the_assumptions(cli, batch, status, answer):
    result = cli("memory", *MLP, "float32[8,4]", "--gpu", "t4", "--set", f"batch={batch}")
    lines = result.stdout.splitlines()
    assert result.exit_code == status and lines[0].startswith(f"{answer} 14.74 GiB (t4)") and "% of" in lines[0]
    assert "assumptions:" in lines and lines[-2].startswith("at the peak: ") and len(lines) <= 24


def test_the_help_cuts_no_sentence_short_and_lists_a_commands_own_options_first(cli):
    assert "...\n" not in cli("--help").stdout.partition("Commands:")[2]
    for command in "check", "memory", "plan":
        own, _, training = cli(command, "--help").stdout.partition("\nTraining:\n")
        assert "--json" in own and "--train" not in own and "--train" in training


def test_the_formula_that_is_shown_covers_the_sizes(cli, tmp_path):
    (tmp_path / "long.py").write_text("def f(x): return x.repeat(3) if x.shape[0] > 512 else x * 2\n")
    arguments = "memory", "long.py:f", "--input", "f32[n]", "--set", "n=1000", "--verbose"
    assert "peak bytes on cpu: 16*n\n  where n >= 513" in cli(*arguments).stdout
    assert json.loads(cli(*arguments, "--json").stdout)["formula"] == "16*n"


def test_a_long_formula_is_summarised(cli, tmp_path):
    (tmp_path / "long.py").write_text("def f(x): return [x[::step] * 2 for step in range(2, 40)]\n")
    arguments = "memory", "long.py:f", "--input", "f32[n]"
    assert "terms in n; --json has it whole" in cli(*arguments).stdout
    assert "// 39" in json.loads(cli(*arguments, "--json").stdout)["formula"]


def test_a_saved_trace_for_the_cpu_is_not_judged_by_a_card(cli):
    cli("trace", *MLP, "f32[8,4]", "-o", "cpu.mtp")
    cli("trace", *MLP, "f32[8,4]", "--gpu", "t4", "-o", "t4.mtp")
    results = [cli("memory", file, "--gpu", "t4", "--set", "batch=2") for file in ("cpu.mtp", "t4.mtp")]
    assert [each.exit_code for each in results] == [2, 0] and "ran on the cpu" in results[0].stderr


def test_declared_sizes_and_undecided_ones_set_the_status(cli):
    target = "check", "models.py:make", "--input", "f32[n,8]"
    assert [cli(*target, *more).exit_code for more in ([], ["--dim", "n<=9"], ["--dim", "n % 2 == 0"])] == [0, 1, 0]
    undecided = cli("check", "models.py:loop", "--input", "f32[n,8]", "--json")
    assert (undecided.exit_code, json.loads(undecided.stdout)["verdict"]) == (3, "undecided")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", *MLP, "float32[8;4]"], "float32[8;4]\n           ^"),
        (["check", *MLP, "flaot32[8]"], "did you mean float32"),
        (["check", *MLP[:3]], "missing a required argument: 'w'"),
        (["check", *MLP, "f32[8,4]", "--dim", "seq<=4"], "--dim names seq"),
        (["check", "net.py:mlp", "--input", "f32[n]"], "missing a required argument: 'w'"),
        (["check", "net"], "write file.py:name"),
        (["check", "none.py:f"], "there is no file none.py"),
        (["check", "net.py:other"], "it has: mlp"),
        (["check", "broken.py:f"], "No module named 'no_such_library'"),
        (["check", "models.py:Needy"], "needs the arguments width"),
        (["check", "hf:./nowhere"], "there is no file"),
        (["memory", *MLP, "f32[8,4]", "--set", "batch=many"], "cannot read --set"),
        (["memory", *MLP, "f32[8,4]", "--set", "rows=2"], "no size named 'rows'"),
        (["memory", *MLP, "f32[8,4]", "--fit", "batch", "--budget", "plenty"], "cannot read the budget"),
        (["memory", *MLP, "f32[8,4]", "--fit", "batch", "--gpu", "a100"], "a100-40gb, a100-80gb"),
        (["memory", *MLP, "f32[8,4]", "--gpu", "t4", "--device", "cpu"], "does not go with --device cpu"),
        (["memory", *MLP, "f32[8,4]", "--gpu", "none.toml"], "cannot read the card none.toml"),
        (["check", *MLP, "f32[8,4]", "--attention", "eager"], "--attention goes with an hf: target"),
        (["run", "net.py"], "not a saved metatensor program"),
    ],
)
def test_a_wrong_call_exits_2_and_says_why(cli, arguments, message):
    result = cli(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_traced_model_runs_where_pytorch_cannot_be_imported(cli):
    model, x = torch.nn.Linear(8, 4), torch.randn(6, 8)
    np.savez("weights.npz", **{f"0.{name}": each for name, each in model.state_dict().items()})
    np.save("x.npy", x)
    assert cli("trace", "models.py:make", "--input", "f32[n,8]", "-o", "model.mtp").exit_code == 0
    code = "import sys; sys.modules['torch'] = None; from metatensor.cli import main; main()"
    subprocess.run(
        [
            sys.executable,
            "-c",
            code,
            "run",
            "model.mtp",
            "--weights",
            "weights.npz",
            "--input",
            "x.npy",
            "-o",
            "out.npz",
        ],
        check=True,
    )
    np.testing.assert_allclose(np.load("out.npz")["output"], model(x).detach().view(8, -1), atol=1e-6)
    assert "needs n % 2 == 0" in cli("check", "model.mtp").output


@pytest.mark.parametrize(
    ("dims", "status"),
    [
        (["n%2==0", "n%3==0"], 0),
        (["n%2==0,n%9==0"], 0),
        (["n%3==0", "n<=12"], 1),
        (["n==6", "n<=100", "n>=1"], 0),
        (["n<7", "n>5", "2<=n<=50"], 0),
        (["n>=8", "n<=4"], 2),
        (["n==6", "n==12"], 2),
        (["n%4==0", "n%3==0", "n<12"], 2),
    ],
)
def test_all_that_is_declared_of_a_size_holds(cli, tmp_path, dims, status):
    (tmp_path / "fold.py").write_text("def fold(x): return x.view(-1, 6)\n")
    result = cli("check", "fold.py:fold", "--input", "f32[n]", *[f"--dim={each}" for each in dims])
    assert (result.exit_code, "no size n meets" in result.stderr) == (status, status == 2)


def test_an_npy_output_is_one_array(cli, tmp_path):
    (tmp_path / "two.py").write_text("def one(x): return {'y': x + 1}\ndef two(x): return x + 1, x + 2\n")
    np.save("x.npy", np.zeros(2, "f4"))
    for name in "one", "two":
        cli("trace", f"two.py:{name}", "--input", "f32[n]", "-o", f"{name}.mtp")
    assert cli("run", "one.mtp", "--input", "x.npy", "-o", "y.npy").exit_code == 0
    refused = cli("run", "two.mtp", "--input", "x.npy", "-o", "y.npy")
    assert (refused.exit_code, "the result has 2" in refused.stderr) == (2, True)
    assert np.load("y.npy").tolist() == [1, 1]


@pytest.mark.parametrize("name", ["weights", "seed", "executor", "checking"])
def test_an_input_may_have_the_name_of_an_option(cli, tmp_path, name):
    (tmp_path / "named.py").write_text(f"def f(x, {name}): return x - {name}\n")
    np.save("x.npy", np.full(2, 5, "f4"))
    np.save("w.npy", np.ones(2, "f4"))
    cli("trace", "named.py:f", "--input", "f32[n]", "--input", f"{name}=f32[n]", "-o", "f.mtp")
    cli("run", "f.mtp", "--input", f"{name}=w.npy", "--input", "x=x.npy", "--seed", "1", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [4, 4]


def test_help_loads_neither_the_tracer_nor_a_library_of_arrays():
    words = [sys.executable, "-X", "importtime", "-m", "metatensor", "--help"]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "metatensor.cli" in loaded
    assert not loaded & {"numpy", "torch", "sympy", "metatensor.rules", "metatensor.tracing.builder"}
