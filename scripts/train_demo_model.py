"""Train the CNN of `wgpu-runtime demo`, and store it with the digits that it never saw.

    pip install torch onnx scikit-learn && python scripts/train_demo_model.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, 1998, CC BY 4.0), in the copy that scikit-learn ships.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

TARGET = Path(__file__).parents[1] / "wgpu_runtime/cli"
EPOCHS = 30


def block(channels: int, filters: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU()]


def as_input(pixels: np.ndarray) -> torch.Tensor:
    return torch.tensor(pixels[:, None] / 16, dtype=torch.float32)


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    train_x, test_x, train_y, test_y = train_test_split(
        digits.images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    network = nn.Sequential(
        *block(1, 16),
        *block(16, 32),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(512, 10),
    )
    images, labels = as_input(train_x), torch.tensor(train_y)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    classifier = nn.Sequential(network, nn.Softmax(dim=1)).eval()
    accuracy = (classifier(as_input(test_x)).argmax(1).numpy() == test_y).mean()
    print(f"Accuracy on {len(test_y)} held-out digits: {accuracy:.1%}")
    torch.onnx.export(
        classifier,
        (images[:2],),
        TARGET / "digits.onnx",
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=18,
        dynamo=False,  # The newer exporter stores local source paths in the file.
    )
    pixels, answers = test_x.astype(np.uint8), test_y.astype(np.uint8)
    np.savez_compressed(TARGET / "digits.npz", pixels=pixels, labels=answers)


if __name__ == "__main__":
    main()
