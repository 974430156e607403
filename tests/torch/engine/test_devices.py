"""GPUs that are named by a number."""

import pytest
import torch

import metatensor as mt
from metatensor.torch import fake_mode, function

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_number_0_names_the_first_gpu():
    x = mt.ones(2)
    made = x.cuda(0), x.cuda(None), x.to(0), x.to(device=0), x.new_tensor([1], device=0), mt.as_tensor([1], device=0)
    assert {each.device for each in made} == {"cuda:0"}
    with fake_mode():
        fake = torch.ones(2)
        made = fake.cuda(0), fake.new_tensor([1], device=0), torch.tensor([fake[0]], device=0)
    assert {each.device for each in made} == {torch.device("cuda", 0)}


def test_a_gpu_given_by_number_is_no_fault_of_the_model():
    report = mt.check(function(lambda x: x + torch.ones(1, device=0)), mt.spec("f32[n]@cuda"))
    assert not report.errors
    assert report.ok or "needs a real GPU" in str(report)
