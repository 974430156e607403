"""`torch.compile` in a script."""

import pytest

from metatensor import torch_private
from metatensor.inductor.messages import SCHEDULES

pytestmark = pytest.mark.skipif(not torch_private.CAN_SCHEDULE, reason="this release is sized as eager")
SCRIPT = """
import torch

@torch.compile
def step(x, ids):
    return x.expand(64, -1, -1).sin().amax(0), ids + 1

torch.compiler.cudagraph_mark_step_begin()
largest, following = step(torch.empty(1 << 14, 1 << 14, device="cuda"), torch.tensor([3, 4]).cuda())
assert torch.cuda.max_memory_allocated() >> 30 == 2 and following.tolist() == [4, 5]
"""


def test_a_step_fits_that_eager_code_would_not_and_its_schedule_is_kept(dry_run, monkeypatch, tmp_path):
    monkeypatch.setenv("METATENSOR_CACHE_DIR", str(tmp_path / "cache"))
    answer = dry_run(SCRIPT, "--gpu", "t4")
    assert (answer["status"], answer["compiled"], answer["left_eager"]) == (0, True, None), answer.get("error")
    assert "Inductor schedules" in answer["printed"] and not answer["files"]
    assert len(SCHEDULES._keys()) == 1
    again = dry_run(SCRIPT, "--gpu", "t4")
    assert again["peak"] == answer["peak"] and "Inductor schedules" not in again["printed"] and not again["files"]


WINDOW_ON_RANDOM_DOCUMENTS = """
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

documents = (torch.randint(50_000, (1024,), device="cuda") == 0).cumsum(0)
mask = create_block_mask(lambda b, h, q, k: (documents[q] == documents[k]) & (q // 128 == k // 128), 1, 1, 1024, 1024)
x = torch.empty(1, 1, 1024, 64, device="cuda")
torch.compile(flex_attention)(x, x, x, block_mask=mask)
"""


def test_flex_attention_skips_blocks_of_a_mask_that_random_tokens_have_a_part_in(dry_run):
    answer = dry_run(WINDOW_ON_RANDOM_DOCUMENTS, "--gpu", "h100")
    assert answer["flops"] == 4 * 1024 * 128 * 64


def test_another_backend_is_named_in_the_first_line(dry_run):
    script = "import torch\ntorch.compile(torch.sin, backend='aot_eager')(torch.ones(8, device='cuda'))"
    first, *_ = dry_run(script, "--gpu", "t4", as_json=False).stdout.splitlines()
    assert first.startswith("fits") and "the figure is eager's, because" in first


def test_the_script_is_not_blamed_for_what_it_does_only_under_dynamo(dry_run):
    script = "import torch\ntorch.compile(lambda: torch.compiler.is_compiling() and {}['dynamo'])()"
    assert dry_run(script, "--gpu", "t4")["status"] == 3
