"""A shuffled epoch with a few long texts, and a validation after each."""

import torch
from data import language_model, loss_of, pad, texts
from torch.utils.data import DataLoader

model = language_model()
optimizer = torch.optim.AdamW(model.parameters())
training = DataLoader(texts(400, rare=[700]), 8, shuffle=True, collate_fn=pad)
validation = DataLoader(texts(100, seed=1), 16, collate_fn=pad)
for _ in range(6):
    model.train()
    for ids in training:
        loss_of(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        print(sum(loss_of(model, ids).item() for ids in validation))
