"""Plain loops: when a dry run stops, what it reports, and how that compares with a real run."""

import textwrap

import pytest

from benchmarks.dry_run import SCRIPTS
from tests.dry_run.loops import loop

PLAIN = (SCRIPTS / "plain.py").read_text()


def test_the_peak_on_the_cpu_is_that_of_a_real_run(dry_run, real_peak):
    answer = dry_run(PLAIN, "--device", "cpu")
    assert abs(answer["peak"] / real_peak() - 1) < 0.01


def test_steps_are_run_with_accumulation_counted(dry_run):
    answer = dry_run(PLAIN, "--gpu", "t4", "--steps", "2", arguments=["--batch-size", "64", "--workers", "1"])
    assert (answer["status"], answer["ending"], answer["steps"]) == (0, "steps", 2)
    (batch,) = answer["batches"]
    assert (batch["calls"], batch["inputs"][0]["tensor"]) == (4, "float32[64, 16, 32]@cuda:0")
    assert "batch 4: loss 0.500" in answer["printed"]


def test_looking_for_leaks_keeps_no_local_variable_alive(dry_run):
    source = loop(rows=4096, after="copy.deepcopy(y)", before="import copy")
    in_a_function = f"def main():\n{textwrap.indent(source, '    ')}main()"
    assert dry_run(in_a_function, "--device", "cpu")["peak"] == dry_run(source, "--device", "cpu")["peak"]


def test_steps_go_on_to_the_short_batch(dry_run):
    options = {"arguments": ["--batch-size", "8", "--samples", "36"], "as_json": False}
    assert (
        "Not seen: batch 5, the epoch's last, has 4 and not 8 rows" in dry_run(PLAIN, "--steps", "2", **options).stdout
    )
    assert "Sequential(float32[4, 16, 32])" in dry_run(PLAIN, **options).stdout
    assert "Sequential(float32[4, 16, 32])" in dry_run(PLAIN, "--steps", "3", **options).stdout


def test_weights_far_larger_than_this_machine_do_not_fit_the_card(dry_run):
    answer = dry_run(
        loop(model="nn.Linear(16, 1 << 17), nn.Linear(1 << 17, 1 << 17), nn.Linear(1 << 17, 4)"), "--gpu", "t4"
    )
    assert (answer["status"], answer["fits"]) == (1, False)
    # Weights, gradients and Adam's two moments.
    assert answer["peak"] > 4 * 4 * (1 << 34)


def test_fit_finds_the_edge(dry_run):
    source = loop(rows="int(sys.argv[1])")
    answer = dry_run(source, "--budget", "3MiB", "--fit", arguments=["{}"])
    largest = answer["fit"]["{}"]
    assert len(answer["tried"]) <= 8
    assert [
        dry_run(source, "--budget", "3MiB", arguments=[str(rows)])["status"] for rows in (largest, largest + 1)
    ] == [0, 1]


def test_every_optimizer_takes_two_steps(dry_run):
    before = "other = nn.Linear(4, 4).cuda(); rare = torch.optim.RMSprop(other.parameters())"
    after = "if step % 5 == 4: other(out.detach()).sum().backward(); rare.step()"
    answer = dry_run(loop(before=before, after=after))
    assert 10 <= answer["steps"] < 20 and (answer["steps_of_run"], answer["warnings"]) == (100, [])


def test_a_later_phase_with_a_new_optimizer_is_followed(dry_run):
    answer = dry_run(loop(after="if step == 1: optimizer = torch.optim.AdamW(model.parameters())"))
    assert answer["steps"] >= 4 and (answer["steps_of_run"], answer["warnings"]) == (100, [])


def test_an_optimizer_that_never_steps_is_named(dry_run):
    answer = dry_run(loop(steps=3).replace("optimizer.step()", "pass"))
    assert (answer["ending"], answer["status"]) == ("script ended", 0)
    assert "Adam never took a step" in answer["warnings"][0]


@pytest.mark.parametrize(
    ("source", "limit", "reason"),
    [
        ("import time\ntime.sleep(600)", "seconds=1", "1 seconds and was at train.py:2"),
        ("import signal, time\nsignal.alarm(0)\ntime.sleep(600)", "seconds=1", "was at train.py:3"),
        ("import torch\nx = torch.ones(2).cuda()\nwhile True: x = x + 1", "operators=500", "500 calls"),
    ],
)
def test_a_script_that_never_steps_ends_at_a_stated_limit(dry_run, source, limit, reason):
    answer = dry_run(source, "--limit", limit)
    assert (answer["status"], answer["ending"]) == (3, "limit")
    assert reason in answer["warnings"][0]


def test_a_run_that_was_cut_off_does_not_say_that_it_fits(dry_run):
    source, options = loop(after="if step == 1: import time; time.sleep(600)"), ("--gpu", "t4", "--limit", "seconds=2")
    assert dry_run(source, *options, as_json=False).stdout.startswith("undecided: the run was cut off; until then")
    assert dry_run(source, *options)["fits"] is None


@pytest.mark.parametrize("system", ["impatient"])
def test_a_script_that_cannot_be_interrupted_is_killed(dry_run):
    source = "import signal, time\nsignal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\ntime.sleep(600)"
    answer = dry_run(source, "--limit", "seconds=1")
    assert answer["status"] == 3 and "did not stop after 1 seconds" in answer["error"]


def test_a_module_gets_its_own_arguments(dry_run, cli, tmp_path):
    (tmp_path / "job.py").write_text("import sys\nassert __name__ == '__main__' and sys.argv[1:] == ['--gpu', 'x']")
    assert "the script ended without training" in cli("dry-run", "-m", "job", "--gpu", "x").stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.py", "there is no script absent.py"),
        ("-m absent", "absent"),
        ("--fit --gpu t4 train.py", "--fit needs {}"),
        ("--gpu t4 --device cpu train.py", "does not go with"),
        ("train.py --unknown", "exited with status 2"),
    ],
)
def test_wrong_calls_are_told_from_faults(dry_run, cli, tmp_path, words, cause):
    (tmp_path / "train.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()")
    result = cli("dry-run", *words.split())
    assert result.exit_code == 2 and cause in result.stderr


def test_a_moving_average_takes_memory_and_adds_no_parameters(dry_run):
    layers = "nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 16), nn.Linear(16, 4)"
    alone = dry_run(loop(model=layers, steps=3))
    both = dry_run(loop(model=layers, steps=3, before="ema = torch.optim.swa_utils.AveragedModel(model)"))
    assert both["parameters"] == alone["parameters"] == 2 * 17 * 16 + 17 * 4 and both["peak"] > alone["peak"]


def test_saving_copies_one_storage_at_a_time_to_the_host(dry_run):
    answer = dry_run("import torch; torch.save([torch.ones(1 << 22, device='cuda')[:9999] for _ in 'abc'], 'out.pt')")
    assert answer["by_device"]["cpu"] == pytest.approx(4 << 22, rel=0.01)
