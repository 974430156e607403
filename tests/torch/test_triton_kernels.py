"""Launches of Triton kernels. Triton has no wheel for most laptops, so a module with its two classes stands in."""

import sys
from types import ModuleType

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

ROWS = mt.spec("float32[n, 8]@cuda")


class Kernel:
    def run(self, *args, **kwargs):
        raise RuntimeError("0 active drivers ([]). There should only be one.")


class TunedKernel(Kernel):
    pass


@pytest.fixture
def import_triton(monkeypatch):
    runtime = ModuleType("triton.runtime")
    runtime.JITFunction, runtime.Autotuner = Kernel, TunedKernel
    monkeypatch.delitem(sys.modules, runtime.__name__, raising=False)
    return lambda: monkeypatch.setitem(sys.modules, runtime.__name__, runtime)


@pytest.mark.parametrize("kernel", [Kernel(), TunedKernel()])
@pytest.mark.parametrize("is_imported_late", [False, True])
def test_a_launch_is_skipped_and_listed(import_triton, kernel, is_imported_late):
    @function
    def doubled(x):
        import_triton()
        y = torch.empty_like(x)
        kernel.run(x[:1].expand_as(x), out=y, grid=(len(x),))
        return y

    if not is_imported_late:
        import_triton()
    report = mt.check(doubled, ROWS)
    assert report.ok and "Triton kernels were not run" in str(report) and "rows are independent" not in str(report)
    assert mt.estimate_memory(doubled, ROWS).at(n=1024).peak == 2 * 1024 * 8 * 4
    with pytest.raises(mt.RunError, match="Triton"):
        report.program.run(torch.ones(2, 8).numpy())


def test_what_a_kernel_may_have_written_is_unknown(import_triton):
    @function
    def counted(x):
        count, offsets = torch.zeros((), dtype=torch.int32, device="cuda"), torch.arange(3, device="cuda")
        Kernel().run(x, offsets, count)
        return x[:, : offsets[2].item()] if count > 0 else x[:, :2]

    import_triton()
    memory = mt.estimate_memory(counted, ROWS)
    assert len(memory.value_branches) == 1 and str(mt.check(counted, ROWS).outputs.shape) == "(n, 2)"
