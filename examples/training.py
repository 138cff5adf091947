"""Quantization-aware training of a small network with 4-bit weights and activations, on handwritten digits.

The data is the UCI set of 8x8 digits (Alpaydin and Kaynak) that comes with scikit-learn.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import wrapq

EPOCHS = 15


def block(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def network() -> nn.Module:
    """Depthwise convolutions, as in a MobileNet."""
    return nn.Sequential(
        block(1, 16, 3),
        block(16, 16, 3, stride=2, groups=16),
        block(16, 32, 1),
        block(32, 32, 3, groups=32),
        block(32, 32, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 10),
    )


def train(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> None:
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(images)).split(50)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    model.train()
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    torch.manual_seed(parser.parse_args().seed)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images, test_images = (torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16).split(1200)
    labels, test_labels = torch.tensor(digits.target)[order].split(1200)

    @torch.no_grad()
    def report(name: str, model: nn.Module) -> None:
        print(f"{name:24}{(model(test_images).argmax(1) == test_labels).float().mean():.1%} right")

    model = network()
    train(model, torch.optim.Adam(model.parameters(), 1e-2), images, labels)
    report("float", model)

    q = wrapq.quantize(model, wrapq.Recipe(weights="int4", inputs="uint4", steps=[]), images.split(100))
    report("4 bits, rounded", q)

    weights = list(q.parameters())
    scales = wrapq.begin_training(q)
    optimizer = torch.optim.Adam([{"params": weights, "lr": 5e-3}, {"params": scales, "lr": 1e-2}])
    train(q, optimizer, images, labels)
    wrapq.end_training(q)
    report("4 bits, after training", q)


if __name__ == "__main__":
    main()
