"""Memory where values share a known total out, as a router does with tokens."""

import pytest
import torch
from torch import nn

import metatensor as mt


class Experts(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, n), nn.ReLU(), nn.Linear(n, 8)) for n in widths)

    def forward(self, x, counts):
        parts = x.split(counts if isinstance(counts, list) else counts.tolist())
        return torch.cat([expert(part) for expert, part in zip(self.experts, parts)])


@pytest.mark.parametrize("widths", [(64, 64, 64, 64), (64, 512, 64, 64), (64, 64, 64, 512)])
@torch.no_grad()
def test_the_range_goes_from_an_even_routing_to_the_worst(widths):
    model, rows = Experts(widths), mt.spec("f32[n, 8]")
    least, most = mt.estimate_memory(model, rows, mt.spec("i64[4]")).at(n=400).peak_range
    routings = [[100] * 4, [400, 0, 0, 0], [0, 400, 0, 0], [0, 0, 400, 0], [0, 0, 0, 400], [10, 300, 20, 70]]
    peaks = [mt.estimate_memory(model, mt.spec("f32[400, 8]"), each).at().peak for each in routings]
    assert (least, most) == pytest.approx((peaks[0], max(peaks)), abs=64)


def test_many_counts_need_no_solver(monkeypatch):
    monkeypatch.delattr("metatensor.symbolic.solver.solve")
    program = mt.trace(Experts([8] * 16), mt.spec("f32[n, 8]"), mt.spec("i64[16]"))
    assert str(program.outputs.shape[0]) == "n"
