"""Batches that were made beforehand, of which a late one is the largest."""

import torch
from data import language_model, loss_of, pad, texts
from tqdm import tqdm

rows = texts(600, rare=[500])
batches = [pad(rows[start : start + 8]) for start in range(0, len(rows), 8)]
model = language_model()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    for number, ids in enumerate(tqdm(batches, disable=None)):
        loss_of(model, ids).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
with torch.inference_mode():
    print([loss_of(model, ids).item() for ids in batches[:20]][-1])
