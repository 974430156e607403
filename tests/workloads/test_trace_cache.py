"""Answers from the cache equal fresh ones, and an entry that may be stale is never used."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as hf

from metatensor.graph.io.pickling import from_bytes
from metatensor.runtime.disk_cache import FOLDER_VARIABLE
from metatensor.symbolic.limits import LimitError
from metatensor.workloads import request, trace_cache
from metatensor.workloads.plans import search

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4, vocab_size=500)
SMALL_GPT2 = hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=64)
ASK = "memory", "hf:model", "--set", "batch=2,seq=8"


@pytest.fixture(autouse=True)
def builds(cli, tmp_path, monkeypatch):
    """Gets an item each time that a model is built."""
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "cache"))
    hf.LlamaConfig(**SMALL).save_pretrained("model")
    built, load = [], request.load_target
    monkeypatch.setattr(request, "load_target", lambda *args: built.append(args) or load(*args))
    return built


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (hf.LlamaConfig(**SMALL), "--train --gpu rtx4090 --checkpointing --accumulation 4"),
        (hf.LlamaConfig(**SMALL), "--train --gpu t4 --quantize nf4 --lora 4"),
        (hf.LlamaConfig(**SMALL), "--serve --gpu h100"),
        (hf.LlamaConfig(**SMALL), "--train --gpu h100 --world-size 2"),
        (
            hf.MixtralConfig(num_key_value_heads=2, num_local_experts=2, **SMALL | {"vocab_size": 99}),
            "--gpu h100 --config experts_implementation=eager",
        ),
        (SMALL_GPT2, "--budget 40MB"),
    ],
)
def test_cached_answers_equal_fresh_ones(cli, builds, config, options):
    config.save_pretrained("model")
    questions = ["--set batch=3,seq=20", "--set batch=1,seq=100 --json", "--set seq=32 --fit batch --json"]
    if "--gpu" in options:
        # On a card, a model this small would take long to reach the largest batch.
        questions.pop()

    def answers(*more):
        results = [cli("memory", "hf:model", *options.split(), *each.split(), *more) for each in questions]
        return [(each.exit_code, each.output) for each in results]

    fresh = answers("--no-cache")
    assert fresh[0][0] == 0 and not trace_cache.TRACES.file.exists()
    assert answers() == fresh
    builds.clear()
    assert answers() == fresh
    assert not builds


@pytest.mark.parametrize("command", ["memory", "plan"])
def test_other_sizes_need_no_pytorch(cli, monkeypatch, command):
    cli(command, *ASK[1:], "--train", "--gpu", "h100")
    words = [command, *ASK[1:3], "batch=5,seq=77", "--train", "--gpu", "h100", "--json"]
    # Importing PyTorch's compiler sets it.
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    code = "import sys; sys.modules['torch'] = None; from metatensor.cli import main; main()"
    # The key holds the packages on the path.
    code = f"import sys; sys.path[:] = {sys.path!r}; {code}"
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == json.loads(cli(*words, "--no-cache").stdout)


@pytest.fixture
def helper(builds, monkeypatch):
    """An imported module whose file a test may change."""
    Path("helper.py").write_text("")
    monkeypatch.setitem(sys.modules, "helper", type(sys)("helper"))
    sys.modules["helper"].__file__ = str(Path("helper.py").resolve())


def edit_config(_):
    hf.LlamaConfig(**SMALL | {"vocab_size": 600}).save_pretrained("model")


def add_quantization(_):
    Path("model/quantize_config.json").write_text('{"bits": 4, "group_size": 32}')


def edit_code(_):
    Path("helper.py").write_text("# edited")


def install_package(_):
    Path("site/flash_attn-2.0.dist-info").mkdir()


def add_package_without_a_version(_):
    Path("site/kernels").mkdir()
    Path("site/kernels/__init__.py").touch()


def put_a_checkout_first(monkeypatch):
    Path("checkout/transformers").mkdir(parents=True)
    Path("checkout/transformers/__init__.py").touch()
    monkeypatch.syspath_prepend("checkout")


def reorder_the_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path[1:], sys.path[0]])


def link_to_a_copy(_):
    """Of the same time and size."""
    shutil.copy2("helper.py", "copy")
    Path("helper.py").unlink()
    Path("helper.py").symlink_to("copy")


def damage_entry(_):
    file = trace_cache.TRACES.file
    file.write_bytes(file.read_bytes().replace(b"lm_head", b"lm_hexd"))


def set_variable(monkeypatch):
    monkeypatch.setenv("TORCH_SOMETHING", "1")


@pytest.mark.parametrize(
    "change",
    [
        *(edit_config, add_quantization, edit_code, install_package, damage_entry, set_variable),
        *(add_package_without_a_version, put_a_checkout_first, reorder_the_path, link_to_a_copy),
    ],
)
def test_a_stale_or_damaged_entry_is_not_used(cli, builds, helper, monkeypatch, change):
    Path("site").mkdir()
    monkeypatch.syspath_prepend("site")
    cli(*ASK)
    cli(*ASK)
    assert len(builds) == 1
    change(monkeypatch)
    answer = cli(*ASK).output
    assert len(builds) == 2
    assert answer == cli(*ASK, "--no-cache").output


PLAN = "plan", *ASK[1:], "--gpu", "h100"


@pytest.fixture
def searches(monkeypatch):
    """Gets an item each time that a plan is worked out."""
    searched, work_out = [], search._search
    monkeypatch.setattr(search, "_search", lambda *args: searched.append(args) or work_out(*args))
    return searched


@pytest.mark.parametrize("change", [edit_config, edit_code, set_variable])
def test_a_plan_is_kept_while_its_sources_stay_the_same(cli, searches, helper, monkeypatch, change):
    assert cli(*ASK, "--gpu", "h100").exit_code == 0
    # The code that only a trace needed counts too, though this plan has its trace from the cache.
    monkeypatch.delitem(sys.modules, "helper")
    assert cli(*PLAN).output == cli(*PLAN).output and len(searches) == 1
    change(monkeypatch)
    assert cli(*PLAN).exit_code == 0 and len(searches) == 2


def test_a_plan_is_not_kept_if_a_variant_met_a_limit(cli, monkeypatch):
    estimate = request.Request.estimate_memory

    def limited(self, **options):
        if self.autocast:
            raise LimitError("building the model took too long")
        return estimate(self, **options)

    with monkeypatch.context() as patch:
        patch.setattr(request.Request, "estimate_memory", limited)
        assert "took too long" in cli(*PLAN, "--train").output
    assert "took too long" not in cli(*PLAN, "--train").output


def test_a_card_is_known_by_its_content(cli):
    for gib in 8, 16:
        Path("card.toml").write_text(f'capability = "8.6"\nusable_gib = {gib}\n')
        assert f"fits in {gib}.00 GiB" in cli(*ASK, "--gpu", "card.toml").output


def test_the_users_own_code_is_not_cached(cli):
    Path("own.py").write_text(
        "import torch\nnet = torch.nn.Linear(4, 4)\n"
        "def loss(model, input_ids):\n    return model(input_ids).logits.sum()\n"
    )
    assert cli("memory", "own.py:net", "--input", "float32[2,4]").exit_code == 0
    assert cli(*ASK, "--trust-remote-code").exit_code == 0
    assert cli(*ASK, "--train", "--loss", "own.py:loss").exit_code == 0
    assert not trace_cache.TRACES.file.exists()


def test_reading_builds_only_the_packages_data_classes():
    for item in print, Path, trace_cache.digest:
        with pytest.raises(pickle.UnpicklingError):
            from_bytes(pickle.dumps(item), {})
