"""A validation without `no_grad`, which adds up its losses with their graphs."""

import torch
from data import language_model, loss_of, pad, texts
from torch.utils.data import DataLoader

model = language_model()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    model.train()
    for ids in DataLoader(texts(200), 8, collate_fn=pad):
        loss_of(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    total = 0
    for ids in DataLoader(torch.randint(512, (404, 32)), 8):
        total += loss_of(model, ids)
    del total
