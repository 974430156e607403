"""Scripts that leave their loop to a library, and those for several ranks."""

import json
import subprocess
import sys

import pytest

from benchmarks.dry_run import SCRIPTS

LLAMA_8B = {
    **{"model_type": "llama", "dtype": "bfloat16", "vocab_size": 128256, "hidden_size": 4096},
    **{"intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
}


def in_a_new_process(folder, *words):
    """As a user runs it, so that the library is imported after the card is there."""
    call = [sys.executable, "-m", "metatensor", "dry-run", "--json", "--gpu", "a100-40gb", *map(str, words)]
    return json.loads(subprocess.run(call, cwd=folder, stdout=subprocess.PIPE, check=False).stdout)


def test_trainer_fine_tunes_a_model_of_which_there_is_only_a_config(tmp_path):
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama" / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 2}))
    answer = in_a_new_process(tmp_path, SCRIPTS / "trainer.py")
    assert (answer["fits"], answer["steps"]) == (True, 3)
    # Weights, gradients and two moments, all in bfloat16.
    assert 1 < answer["peak"] / (8 * answer["parameters"]) < 1.2
    assert str(tmp_path / "out/checkpoint-2/optimizer.pt") in [each["path"] for each in answer["files"]]
    assert not (tmp_path / "out").exists()


def test_lightning_trains_with_its_own_optimizer(tmp_path):
    answer = in_a_new_process(tmp_path, SCRIPTS / "lightning_module.py")
    assert (answer["ending"], answer["device"]) == ("script ended", "cuda:0")
    assert {each["gradients"] for each in answer["batches"]} == {True, False}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["ddp", "fsdp", "fsdp1"])
def test_rank_0_holds_what_it_does_in_a_real_run(dry_run, real_peak, method):
    answer = dry_run((SCRIPTS / "ranks.py").read_text(), "--device", "cpu", "--world-size", "2", arguments=[method])
    assert abs(answer["peak"] / real_peak(method, world_size=2) - 1) < 0.05
