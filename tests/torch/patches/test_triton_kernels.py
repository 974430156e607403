"""Launches of Triton kernels. Triton has no wheel for most laptops, so a module with its classes stands in."""

import sys
from pathlib import Path

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

ROWS = mt.spec("float32[n, 8]@cuda")
RUNTIME = """
class JITFunction:
    def run(self, *args, **kwargs):
        raise RuntimeError("0 active drivers ([]). There should only be one.")

class Autotuner(JITFunction):
    pass

class Heuristics:
    run = JITFunction.run

class DriverConfig:
    active = property(JITFunction.run)

driver = DriverConfig()
"""


@pytest.fixture(autouse=True)
def triton(tmp_path, monkeypatch):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").touch()
    (tmp_path / "triton" / "runtime.py").write_text(RUNTIME)
    monkeypatch.syspath_prepend(tmp_path)
    real = {name: sys.modules.pop(name, None) for name in ("triton", "triton.runtime")}
    yield
    for name, module in real.items():
        sys.modules.pop(name, None)
        if module is not None:
            sys.modules[name] = module


def new_kernel(kind="JITFunction"):
    import triton.runtime

    return getattr(triton.runtime, kind)()


@pytest.mark.parametrize("kind", ["JITFunction", "Autotuner", "Heuristics"])
@pytest.mark.parametrize("is_imported_late", [False, True])
def test_a_launch_is_skipped_and_listed(kind, is_imported_late):
    @function
    def doubled(x):
        y = torch.empty_like(x)
        new_kernel(kind).run(x[:1].expand_as(x), out=y, grid=(len(x),))
        return y

    if not is_imported_late:
        new_kernel()
    report = mt.check(doubled, ROWS)
    assert report.ok and "Triton kernels were not run" in str(report) and "rows are independent" not in str(report)
    assert mt.estimate_memory(doubled, ROWS).at(n=1024).peak == 2 * 1024 * 8 * 4
    with pytest.raises(mt.RunError, match="Triton"):
        report.program.run(torch.ones(2, 8).numpy())


def test_what_a_kernel_may_have_written_is_unknown():
    @function
    def counted(x):
        count, offsets = torch.zeros((), dtype=torch.int32, device="cuda"), torch.arange(3, device="cuda")
        new_kernel().run(x, offsets, count)
        return x[:, : offsets[2].item()] if count > 0 else x[:, :2]

    new_kernel()
    memory = mt.estimate_memory(counted, ROWS)
    assert len(memory.value_branches) == 1 and str(mt.check(counted, ROWS).outputs.shape) == "(n, 2)"


def test_a_file_may_ask_the_driver_as_it_is_imported(cli):
    Path("asks.py").write_text(
        "import torch, triton.runtime\n"
        "ARCH = triton.runtime.driver.active.get_current_target().arch\n"
        "def repeated(x): return x.repeat(ARCH)\n"
    )
    assert "[86*n]" in cli("check", "asks.py:repeated", "--input", "float32[n]", "--gpu", "rtx3090").output
    with pytest.raises(RuntimeError, match="active drivers"):
        sys.modules["triton.runtime"].driver.active  # noqa: B018
