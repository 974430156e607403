"""What a script sees of the card, and of the values of its tensors."""

import pytest

from tests.dry_run.loops import loop

SIGHTS = """\
import subprocess, numpy as np, torch
from torch import cuda, nn
assert "T4" in subprocess.check_output(["nvidia-smi"], text=True) and "T4" in subprocess.getoutput("nvidia-smi")
assert cuda.is_available() and cuda.device_count() == torch.accelerator.device_count() == 1
assert cuda.get_device_capability() == (7, 5) and "T4" in cuda.get_device_properties(0).name
assert torch.accelerator.current_accelerator().type == torch.Generator("cuda").device.type == "cuda"
free, total = cuda.mem_get_info()
large = torch.empty(1 << 30, dtype=torch.uint8, device=0)
assert cuda.memory_allocated() == 1 << 30 and cuda.mem_get_info() == (free - (1 << 30), total)
del large
assert (cuda.memory_allocated(), cuda.max_memory_allocated()) == (0, 1 << 30)

assert bytes(torch.from_file(__file__, False, 6, dtype=torch.uint8).tolist()) == b"import"
pinned = torch.ones(3, pin_memory=True)
with cuda.stream(cuda.Stream()):
    assert pinned.is_pinned() and pinned.cuda(non_blocking=True).sum().item() == 3
for data in np.arange(4.0), torch.arange(4.0), [0.0, 1.0, 2.0, 3.0]:
    for make in torch.tensor, torch.as_tensor, torch.asarray:
        made = make(data, device="cuda", dtype=torch.float32)
        assert made.is_cuda and made[made > 1].tolist() == [2, 3]

model = nn.Sequential(nn.LazyLinear(40), nn.Softmax(1)).cuda()
for wrap in nn.DataParallel, torch.jit.script:
    probabilities = wrap(model)(torch.ones(8, 3, device="cuda"))
    assert 0 <= torch.distributions.Categorical(probabilities).sample()[0] < 40
with torch.profiler.profile() as profile:
    assert model[0].weight.is_cuda and isinstance(model[0].weight, nn.Parameter)
profile.export_chrome_trace("trace.json")
"""


def test_the_script_sees_the_card(dry_run):
    answer = dry_run(SIGHTS, "--gpu", "t4")
    assert answer["status"] == 0, answer["error"]
    assert any("TorchScript runs eagerly" in each for each in answer["assumptions"])


def test_a_machine_without_a_gpu_refuses_one(dry_run):
    answer = dry_run("import torch\nassert not torch.cuda.is_available()\ntorch.ones(1).cuda()", "--device", "cpu")
    assert (answer["status"], answer["line"]) == (1, 3)


def test_real_batches_decide_branches(dry_run):
    assert dry_run(loop(after="assert (y < 4).all() and y.sum() == 12 and not loss.isnan()"))["status"] == 0


@pytest.mark.parametrize(("device", "status"), [("cuda", 0), ("cpu", 1)])
def test_only_a_gpu_sums_half_products_in_float32(dry_run, device, status):
    source = f"""
        import torch
        a, total = torch.ones(2, 4, 4, dtype=torch.half, device="{device}"), torch.ones(4, 4, device="{device}")
        torch.addmm(total, a[0], a[1], out_dtype=torch.float32, out=total)
        for result in torch.mm(a[0], a[1], torch.float32) + 1, torch.bmm(a, a, torch.float32) + 1, total:
            assert result.dtype == torch.float32 and result.mean() == 5
        assert torch.baddbmm(total, a, a, torch.float32).mean() == 9
    """
    assert dry_run(source)["status"] == status
