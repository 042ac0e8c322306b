"""The owner trains a digit reader: python train.py WEIGHTS.safetensors [SEED]

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository.
"""

import sys

import torch
from model import build
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def digits() -> list[torch.Tensor]:
    """Training images, test images, and the labels of each. Pixels run from 0 to 1."""
    data = load_digits()
    images, labels = torch.tensor(data.images / 16).float(), torch.tensor(data.target)
    return train_test_split(images, labels, test_size=0.3, random_state=0, stratify=data.target)


def train(path: str, seed: int = 0) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (images, test_images, labels, test_labels), reader = digits(), build()
    optimiser = torch.optim.AdamW(reader.parameters(), 5e-3)
    for _ in range(1000):
        batch = torch.randint(len(images), (64,))
        loss = torch.nn.functional.nll_loss((reader(images[batch]) + 1e-9).log(), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    save_file(reader.state_dict(), path)
    right = (reader(test_images).argmax(dim=1) == test_labels).float().mean()
    print(f"The owner's model reads {right:.1%} of the test images correctly.", flush=True)


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
