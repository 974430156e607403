"""`measured()` and `--measure`, against the profiler's peak of the whole real step."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import metatensor as mt
from metatensor.executors.measuring import bench, process
from metatensor.torch import function, train_step
from tests.memory_oracle import real_peak

pytestmark = pytest.mark.filterwarnings("ignore")


class Mixed(nn.Module):
    """Its operators need valid indices, and values decide the size of one result."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16), nn.LayerNorm(16)

    def forward(self, x):
        tokens = x.flatten(1).argsort(1)[:, :20] % 50
        y = self.norm(self.embed(tokens))
        y = nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        return nn.functional.cross_entropy(y.flatten(0, 1), tokens.flatten() % 16) + y[y > -1e9].sum()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(12, 20, 2, bidirectional=True)

    def forward(self, x):
        return self.layers(x.flatten(1, 2))[0]


def convolutions():
    """The model of the scratch does not know that oneDNN has no kernel for a window wider than the padded image."""
    return nn.Sequential(nn.Conv2d(6, 4, 7, 2, 6, dilation=2), nn.BatchNorm2d(4), nn.ReLU(inplace=True))


def estimate(model, batch=4):
    return mt.estimate_memory(train_step(model), mt.spec("float32[batch, 6, 12, 12]")).at(batch=batch)


def real(model, batch=4):
    return real_peak(train_step(model), torch.rand(batch, 6, 12, 12), held=[model])


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [(convolutions, 0.002), (Mixed, 0.02), (lambda: Recurrent(nn.LSTM), 0.02), (lambda: Recurrent(nn.GRU), 0.1)],
)
def test_the_measured_peak_is_the_real_one(make, tolerance):
    at = estimate(make()).measured()
    assert at.unmeasured == []
    assert at.peak == pytest.approx(real(make()), rel=tolerance)
    assert at.peak == max(at.timeline) == sum(at.by_kind.values())
    assert at.seconds == pytest.approx(sum(at.seconds_by_module.values()))


@pytest.mark.parametrize(("lengths", "width", "tolerance"), [(None, 8, 0.02), ([12] * 16, 0, 0.1)])
def test_an_lstm_is_measured_with_the_kernel_that_eager_takes(lengths, width, tolerance):
    """A packed batch is traced with a padded copy, which eager does not make."""

    def step(x):
        sequence = x if lengths is None else nn.utils.rnn.pack_padded_sequence(x, lengths)
        output = nn.LSTM(4, 32, proj_size=width, bidirectional=True)(sequence)[0]
        (output if lengths is None else output.data).square().sum().backward()

    x = torch.rand(12, 16, 4)
    assert mt.estimate_memory(function(step), x).at().measured().peak == pytest.approx(
        real_peak(step, x), rel=tolerance
    )


def test_the_callers_state_and_the_modelled_breakdown_stay_as_they_were():
    at = estimate(convolutions(), batch=3)
    peak, state = at.peak, torch.get_rng_state()
    assert at.measured().peak != peak
    assert (at.peak, at.seconds, at.measured_on) == (peak, None, None)
    assert torch.equal(state, torch.get_rng_state())


def test_a_call_runs_again_only_on_another_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("METATENSOR_CACHE_DIR", str(tmp_path))
    at = mt.estimate_memory(function(lambda x: x.sin().sin().sin().cos()), torch.ones(5)).at()

    def runs():
        heard = []
        at.measured(progress=lambda done, total: heard.append(done))
        return len(heard)

    # The third call is the view that stands for all views.
    assert [runs(), runs()] == [3, 0]
    here = bench.this_machine()
    monkeypatch.setattr(bench, "ask_worker", lambda machine, request: process.ask_worker(here, request))
    for change in {"threads": 64}, {"version": "2.99"}, {"processor": "another"}:
        monkeypatch.setattr(bench, "this_machine", lambda change=change: replace(here, **change))
        assert runs() == 3


def test_a_call_above_the_cap_keeps_its_modelled_scratch_and_is_listed():
    at = mt.estimate_memory(function(lambda x: x.median().sin()), mt.spec("float32[n]")).at(n=2**40)
    measured = at.measured()
    assert measured.peak == at.peak
    assert measured.unmeasured == [(f"median(float32[{2**40}])", "the tensors take more than the cap of 2.00 GiB")]
    assert f"median(float32[{2**40}])" in measured.assumptions[-1]
    assert measured.seconds is not None


def test_an_lstm_with_the_batch_first_copies_its_gradient():
    model, x = nn.LSTM(7, 32, batch_first=True), torch.rand(9, 16, 7)
    step = train_step(model)
    assert mt.estimate_memory(step, x).at().measured().peak == pytest.approx(real_peak(step, x, held=[model]), rel=0.01)


def test_the_assumptions_say_how_much_of_the_peak_is_modelled_scratch():
    def sentences(fn):
        return mt.estimate_memory(function(fn), mt.spec("float32[n]")).at(n=2**18).assumptions

    assert sentences(torch.sin) == []
    (sentence,) = sentences(torch.median)
    assert sentence.startswith("1.00 MiB of the peak (50%) is kernels' modelled scratch; --measure")
    assert "one thread and AVX2" in estimate(convolutions()).assumptions[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_card_that_is_not_here_is_refused():
    at = mt.estimate_memory(function(torch.sin), mt.spec("float32[4]@cuda")).at()
    with pytest.raises(mt.RunError, match="finds no CUDA GPU"):
        at.measured()


NET = ("net.py:net", "--input", "float32[batch, 6, 12, 12]", "--train")


@pytest.fixture
def net(cli):
    Path("net.py").write_text(f"from {__name__} import convolutions\nnet = convolutions()")


@pytest.mark.parametrize("flags", [["--measure"], []])
def test_the_largest_batch_really_fits_and_the_next_does_not(cli, net, flags):
    result = cli("memory", *NET, *flags, "--fit", "batch", "--budget", "150kB", "--json")
    data = json.loads(result.stdout)
    assert (result.exit_code, data["unmeasured"]) == (0, [])
    assert real(convolutions(), data["fit"]["batch"]) <= 150_000 < real(convolutions(), data["fit"]["batch"] + 1)


def test_the_verdict_on_a_budget_rests_on_the_measurement(cli, net):
    options = *NET, "--set", "batch=4", "--budget", str(estimate(convolutions()).peak)
    assert cli("memory", *options, "--no-measure").exit_code == 0
    assert cli("memory", *options).exit_code == 1
    measured = cli("memory", *options, "--measure", "--verbose")
    assert measured.exit_code == 1
    assert "time of a step, from its measured calls" in measured.stdout
    assert "modelled peak bytes on cpu" in measured.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--measure"], "batch"),
        (["--no-measure", "--measure-cap", "1g"], "does not go with --no-measure"),
        (["--measure", "--measure-cap", "x"], "'x'"),
    ],
)
def test_wrong_options_name_the_cause(cli, net, options, message):
    result = cli("memory", *NET, *options)
    assert result.exit_code == 2
    assert message in result.stderr


def scatter_mean(x):
    """Its scratch has no model."""
    return x.scatter_reduce(0, torch.zeros(1, dtype=torch.int64), x[:1], "mean")


def test_the_command_measures_what_could_move_the_peak_by_default(cli, net):
    def peak(*words):
        return json.loads(cli("memory", *words, "--json").stdout)["peak"]

    expected = pytest.approx(real(convolutions()), rel=0.002)
    assert peak(*NET, "--set", "batch=4") == expected != peak(*NET, "--set", "batch=4", "--no-measure")
    x = torch.rand(1000)
    words = f"{__name__}:scatter_mean", "--input", "float32[1000]"
    assert peak(*words) == pytest.approx(real_peak(scatter_mean, x), rel=0.02) != peak(*words, "--no-measure")


def test_nothing_runs_where_scratch_cannot_move_the_peak(cli, net, monkeypatch):
    monkeypatch.setattr(bench, "bench_for", None)
    layers = "nn.Sequential(nn.Conv1d(16, 16, 1), nn.Flatten(), nn.Linear(64, 2**20), nn.GELU())"
    Path("wide.py").write_text(f"from torch import nn\ndef net():\n    return {layers}")
    for words in ("wide.py:net", "--input", "float32[2, 16, 4]", "--train"), (*NET, "--set", "batch=4", "--gpu", "t4"):
        assert cli("memory", *words).output == cli("memory", *words, "--no-measure").output


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--input float32[4,6,12,12] --measure-cap 1kB", "more than the cap"),
        ("--input float32[4,6,12,12]", "needs --measure"),
    ],
)
def test_what_could_move_the_peak_and_is_not_run_stands_beside_the_figure(cli, net, monkeypatch, words, reason):
    monkeypatch.setattr("metatensor.analysis.memory.measured._UNASKED_FLOPS", 1)
    figure, warning, *_ = cli("memory", "net.py:net", *words.split()).stdout.splitlines()
    assert figure.startswith("peak") and warning.startswith("warning: The peak may be off")
    assert reason in warning and "convolution(" in warning


def test_a_measurement_from_the_cache_needs_no_pytorch(cli, net):
    cli("trace", "net.py:net", "--input", "float32[3, 6, 12, 12]", "-o", "net.mtp")
    process.end_worker()
    first = json.loads(cli("memory", "net.mtp", "--json").stdout)
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr)); "
    code += "from metatensor.cli import main; main()"
    again = subprocess.run([sys.executable, "-c", code, "memory", "net.mtp", "--json"], capture_output=True, text=True)
    assert first["measured_on"] is not None
    assert (json.loads(again.stdout), again.stderr.strip()) == (first, "False")
