"""A small training script, with places in which a test can put its own code."""


def loop(
    before="",
    rows=8,
    steps=100,
    model="nn.Linear(16, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 4)",
    batch="x, y = x.to(device), y.to(device)",
    loss="loss = F.cross_entropy(out, y)",
    after="pass",
):
    """Each argument that is code takes one line."""
    return f"""\
import os, sys, numpy as np, torch
import torch.nn.functional as F
from torch import nn
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential({model}).to(device)
optimizer = torch.optim.Adam(model.parameters())
{before}
for step in range({steps}):
    x, y = torch.randn({rows}, 16), torch.arange({rows}) % 4
    {batch}
    out = model(x)
    {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {after}
"""


def line_of(source, text):
    (number,) = [number for number, line in enumerate(source.splitlines(), 1) if text in line]
    return number
