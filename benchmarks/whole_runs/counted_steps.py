"""A loop that counts its own steps, with an evaluation on larger batches now and then."""

import torch
from data import language_model, loss_of

model = language_model()
optimizer = torch.optim.AdamW(model.parameters())
step = 0
while True:
    if step % 150 == 0 and step > 0:
        with torch.no_grad():
            print(sum(loss_of(model, torch.randint(512, (64, 64))).item() for _ in range(20)))
        torch.save(model.state_dict(), "last.pt")
    for _ in range(2):
        loss_of(model, torch.randint(512, (4, 64 if step % 7 else 48))).backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if step > 400:
        break
