"""The allocator that runs along with a script, and the settings that it follows."""

import pytest

from tests.dry_run.loops import loop

GIB = 1 << 30
# The small tensor pins the first segment, unless that is expandable or too large to split.
FRAGMENTING = """
import os, torch
{before}
def take(gib):
    return torch.empty(int(gib * 2**30), dtype=torch.uint8, device="cuda")
take(7)
{between}
kept = take(0.5), take(9)
"""
VARIABLE = "os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'"


@pytest.mark.parametrize(
    ("before", "between", "fits"),
    [
        ("", "", False),
        (f"torch.cuda.is_available(); {VARIABLE}", "", True),
        (f"torch.cuda.get_device_name(); {VARIABLE}", "", False),
        (f"os.environ['PYTORCH_CUDA_ALLOC_CONF'] = ''; {VARIABLE}", "", False),
        ("", "torch.cuda.memory._set_allocator_settings('max_split_size_mb:128')", True),
        ("", "torch.accelerator.empty_cache()", True),
        (f"{VARIABLE}; torch.cuda.set_per_process_memory_fraction(0.6)", "", False),
        (f"{VARIABLE} + ',per_process_memory_fraction:0.4'", "torch.cuda.set_per_process_memory_fraction(1.0)", False),
        (f"{VARIABLE} + ',per_process_memory_fraction:0.5'", "torch.cuda.set_per_process_memory_fraction(1.0)", True),
    ],
)
def test_the_verdict_follows_what_the_script_tells_the_allocator(dry_run, before, between, fits):
    answer = dry_run(FRAGMENTING.format(before=before, between=between), "--gpu", "t4")
    assert (answer["fits"], answer["status"]) == (fits, 0 if fits else 1)
    assert any("after CUDA had started" in warning for warning in answer["warnings"]) == ("device_name" in before)


def test_torch_cuda_reports_what_was_handed_back_and_set(dry_run):
    source = f"""
        import torch
        from torch import cuda
        free, _ = cuda.mem_get_info()
        torch.empty({10 * GIB}, dtype=torch.uint8, device="cuda")
        assert cuda.memory_reserved() == {10 * GIB} and cuda.memory_allocated() == 0
        cuda.empty_cache()
        assert (cuda.memory_reserved(), cuda.max_memory_reserved(), cuda.mem_get_info()[0]) == (0, {10 * GIB}, free)
        cuda.reset_peak_memory_stats()
        assert cuda.max_memory_allocated() == torch.accelerator.max_memory_reserved() == 0
        assert cuda.get_per_process_memory_fraction() == 1
        cuda.set_per_process_memory_fraction(0.25)
        assert cuda.get_per_process_memory_fraction() == 0.25
        assert cuda.default_generators[0].manual_seed(3).initial_seed() == 3 and not cuda.can_device_access_peer(0, 0)
        assert cuda.get_device_properties(0).pci_bus_id == 0
    """
    answer = dry_run(source, "--gpu", "t4")
    assert answer["status"] == 0, answer


def test_the_scripts_own_figures_are_those_of_the_report(dry_run):
    source = """
        import torch
        from torch import nn
        layers = nn.Embedding(3000, 512), nn.TransformerEncoderLayer(512, 8, batch_first=True), nn.Linear(512, 3000)
        model = nn.Sequential(*layers).cuda()
        optimizer, side = torch.optim.AdamW(model.parameters()), torch.cuda.Stream()
        for length in 300, 700, 500:
            with torch.cuda.stream(side):
                tokens = torch.randint(3000, (8, length)).cuda()
            with torch.autocast("cuda"):
                model(tokens).transpose(0, 1)[:, 1:].logsumexp(-1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    """
    answer = dry_run(source, "--steps", "9")
    assert f"peaks {answer['cuda']['allocated']} {answer['cuda']['reserved']}" in answer["printed"]


def test_asking_for_the_peak_looks_at_each_call_once(dry_run):
    counting = """
from metatensor.analysis.memory.lifetimes import BufferFinder
follow, followed = BufferFinder.follow, []
BufferFinder.follow = lambda finder, steps, *rest: followed.extend(steps) or follow(finder, steps, *rest)
"""
    asking = "torch.cuda.max_memory_allocated(); assert followed and len(followed) == len(set(followed))"
    assert dry_run(counting + loop(after=asking), "--steps", "4")["status"] == 0


def test_tf32_shortens_the_step(dry_run):
    source = """
        import sys, torch
        torch.set_float32_matmul_precision(sys.argv[1])
        x = torch.empty(8192, 8192, device="cuda")
        x @ x
    """
    highest, high = (dry_run(source, arguments=[precision])["seconds"] for precision in ("highest", "high"))
    assert high < highest / 4
