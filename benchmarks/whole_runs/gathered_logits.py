"""An evaluation that keeps every batch's logits, and joins them in the end."""

import torch
from data import language_model, loss_of, pad, texts
from torch.utils.data import DataLoader

model = language_model()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for ids in DataLoader(texts(300), 8, collate_fn=pad):
    loss_of(model, ids).backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval()
predictions, held_out = [], torch.randint(512, (403, 32))
with torch.no_grad():
    for ids in DataLoader(held_out, 8):
        predictions.append(model(ids))
assert (torch.cat(predictions).argmax(-1) == held_out).shape == (403, 32)
