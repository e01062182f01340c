"""A model, data and training loop in plain PyTorch. Nothing here knows of fedsieve."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network():
    layers = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers)


def partition(index, count):
    x, y = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(x[index::count] / 16).float(), torch.tensor(y[index::count]))


def train(model, dataset, rate=0.1):
    """One epoch. Gives the last loss."""
    optimizer = torch.optim.SGD(model.train().parameters(), rate)
    for x, y in DataLoader(dataset, batch_size=32, shuffle=True, drop_last=True):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def accuracy(model, dataset):
    x, y = dataset.tensors
    return (model.eval()(x).argmax(dim=1) == y).float().mean().item()
