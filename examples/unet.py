"""A small U-Net, for the commands of the README and of docs/quick-start.md. As a script, it trains on noise."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(block(*pair) for pair in zip([3, *widths], widths))
        self.middle = block(4 * width, 8 * width)
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, stride=2) for size in reversed(widths))
        self.merge = nn.ModuleList(block(2 * size, size) for size in reversed(widths))
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up, merge in zip(self.up, self.merge):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def train(batch_size):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = TensorDataset(torch.randn(256, 3, 256, 256), torch.randint(2, (256, 256, 256)))
    model = UNet().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(100):
        for images, masks in DataLoader(data, batch_size, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), masks.to(device)).backward()
            optimizer.step()
    torch.save(model.state_dict(), "unet.pt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8)
    train(parser.parse_args().batch_size)
