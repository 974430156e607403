"""Lightning, with a long text in training and outputs kept through each validation."""

import lightning
import torch
from data import language_model, loss_of, pad, texts
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.outputs = language_model(), []

    def training_step(self, ids):
        return loss_of(self.network, ids)

    def validation_step(self, ids):
        self.outputs.append(self.network(ids))

    def on_validation_epoch_end(self):
        self.log("mean", torch.cat(self.outputs).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


training = DataLoader(texts(400, rare=[200]), 8, shuffle=True, collate_fn=pad)
trainer = lightning.Trainer(max_epochs=8, accelerator="cpu", logger=False, enable_progress_bar=False)
trainer.fit(Model(), training, DataLoader(torch.randint(512, (203, 32)), 8))
