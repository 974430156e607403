"""Validation has the longest texts, and loads them in a worker."""

import torch
from data import language_model, loss_of, pad, texts
from torch.utils.data import DataLoader


@torch.no_grad()
def evaluate(model):
    model.eval()
    losses = [loss_of(model, ids) for ids in DataLoader(texts(300, rare=[900]), 16, collate_fn=pad, num_workers=1)]
    model.train()
    return torch.stack(losses).mean()


def main():
    model = language_model()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=300)
    loader = DataLoader(texts(200), 8, shuffle=True, collate_fn=pad)
    batches = iter(loader)
    for step in range(1, 301):
        try:
            ids = next(batches)
        except StopIteration:
            batches = iter(loader)
            ids = next(batches)
        loss_of(model, ids).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(evaluate(model))


if __name__ == "__main__":
    main()
