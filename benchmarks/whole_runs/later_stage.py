"""Only the head is trained at first. Later all is, and on longer texts."""

import torch
from data import language_model, loss_of, pad, texts
from torch.utils.data import DataLoader

model = language_model(256)
model[:-1].requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(texts(100, longest=32), 8, collate_fn=pad)
for epoch in range(12):
    if epoch == 8:
        model.requires_grad_(True)
        loader = DataLoader(texts(100, longest=128), 8, collate_fn=pad)
    for ids in loader:
        loss_of(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
with torch.no_grad():
    loss_of(model.eval(), pad(texts(8)))
