"""Files that a release saved open whole."""

import json
from unittest.mock import ANY

import numpy as np
import pytest
import torch

import metatensor as mt
from metatensor.graph.io.container import VERSION
from tests.released.programs import SAMPLES, answers, network, spectrum

VERSIONS = range(1, VERSION + 1)


def counts_in(summary):
    return [(line.split()[0], *line.split()[-2:]) for line in summary.splitlines()]


@pytest.mark.parametrize("name", ["module", "numpy", "ddp", "fsdp"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_file_gives_the_answers_of_its_release(version, name, tmp_path):
    file = f"version{version}_{name}.mtp"
    released = json.loads((SAMPLES / f"version{version}.json").read_text())[file]
    program = mt.load(SAMPLES / file)
    # The summary has gained columns, and the first release counted no FLOPs for an FFT or a backward pass.
    summary, released["summary"] = released["summary"], ANY
    counts, expected = counts_in(answers(program)["summary"]), counts_in(summary)
    if (version, name) != (1, "numpy"):
        assert [row[:-1] for row in counts] == [row[:-1] for row in expected]
    if version > 1 or name == "module":
        assert counts == expected
    assert answers(program) == released
    program.save(tmp_path / file)
    assert answers(mt.load(tmp_path / file)) == released


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_module_gives_eagers_values(version):
    model, x = network().eval(), torch.randn(5, 4, 6)
    result = mt.load(SAMPLES / f"version{version}_module.mtp").run(x, weights=dict(model.named_parameters()))
    np.testing.assert_allclose(result, model(x).detach(), atol=1e-6)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_numpy_function_gives_numpys_values(version):
    signal = np.sin(np.arange(11, dtype="float32"))
    np.testing.assert_allclose(mt.load(SAMPLES / f"version{version}_numpy.mtp").run(signal), spectrum(signal))
