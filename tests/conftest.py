import gc
import os

# oneDNN's scratch memory depends on the threads and the processor.
os.environ.update(OMP_NUM_THREADS="1", ONEDNN_MAX_CPU_ISA="AVX2", HF_HUB_OFFLINE="1")

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A full collection looks through all the libraries that the tests have imported.
gc.set_threshold(*gc.get_threshold()[:2], 300)

# Figures for a card follow these variables.
for name in [name for name in os.environ if name.endswith(("_ALLOC_CONF", "_WORKSPACE_CONFIG", "_TF32_OVERRIDE"))]:
    del os.environ[name]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in an empty folder."""
    from metatensor.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture
def own_rules(monkeypatch):
    """Rules that the test registers are gone after it."""
    from metatensor.core import registry

    registry.all_operators()
    monkeypatch.setattr(registry, "_operators", dict(registry._operators))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Measurements neither come from the user's cache nor go there."""
    os.environ["METATENSOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
