"""The modelled card as `torch.cuda` reports it."""

import pytest
import torch

import metatensor as mt
from metatensor.torch import fake_mode, function

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU answers for itself")


@pytest.mark.parametrize(
    ("card", "name", "capability", "gib", "has_bfloat16"),
    [("t4", "Tesla T4", (7, 5), 14.74, False), ("rtx4090", "NVIDIA GeForce RTX 4090", (8, 9), 23.64, True)],
)
def test_torch_cuda_reports_the_chosen_card(card, name, capability, gib, has_bfloat16):
    with mt.gpu(card), fake_mode():
        properties = torch.cuda.get_device_properties(0)
        assert properties.name == torch.cuda.get_device_name() == name
        assert (properties.major, properties.minor) == torch.cuda.get_device_capability() == capability
        assert properties.total_memory == torch.cuda.mem_get_info()[1] == pytest.approx(gib * 2**30)
        assert torch.cuda.is_bf16_supported() and torch.cuda.is_bf16_supported(False) == has_bfloat16
        assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert not torch.cuda.is_available() and torch.cuda.device_count() == 0


def test_a_model_can_branch_on_the_card():
    def forward(x):
        return x.bfloat16() if torch.cuda.get_device_properties(x.device).major >= 8 else x.half()

    spec = mt.spec("f32[n]@cuda")
    with mt.gpu("t4"):
        assert mt.trace(function(forward), spec).outputs.dtype == "float16"
    assert mt.trace(function(forward), spec).outputs.dtype == "bfloat16"


def test_a_property_that_is_not_known_is_not_made_up():
    report = mt.check(function(lambda x: x * torch.cuda.get_device_properties(0).L2_cache_size), mt.spec("f32[n]@cuda"))
    assert report.verdict == "undecided" and "L2_cache_size" in str(report)
