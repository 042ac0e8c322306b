"""Train a classifier, and save the rows that it has not seen: python examples/table/train.py

The data is Breast Cancer Wisconsin (Wolberg, Street and Mangasarian), which scikit-learn ships.
"""

import csv
from pathlib import Path

import torch
from model import WEIGHTS, FTTransformer
from safetensors.torch import save_file
from sklearn.datasets import load_breast_cancer


def fit(model, inputs, classes, steps=200):
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(steps):
        rows = torch.randint(len(classes), (64,))
        loss = torch.nn.functional.nll_loss(model(*(x[rows] for x in inputs)).log(), classes[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model.eval()


def main():
    torch.manual_seed(0)
    data, folder = load_breast_cancer(), Path(WEIGHTS).parent
    seen, unseen = torch.randperm(len(data.data)).tensor_split([170])
    malignant = torch.tensor(data.target == 0).long()  # "benign" sorts first, so it is class 0
    model = fit(FTTransformer(), [torch.tensor(data.data).float()[seen]], malignant[seen])
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), WEIGHTS)
    with (folder / "patients.csv").open("w", newline="") as file:
        names = [name.replace(" ", "_") for name in data.feature_names]
        rows = ([n, *data.data[n], data.target_names[data.target[n]]] for n in unseen.tolist())
        csv.writer(file).writerows([["id", *names, "diagnosis"], *rows])
    print(f"Wrote {WEIGHTS} and {folder / 'patients.csv'}")


if __name__ == "__main__":
    main()
