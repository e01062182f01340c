"""Several labels for each sample: which classes are in a row of pictures?

fedsieve run --task examples.tasks.multi_label:Shelves --data train-images-idx3-ubyte.gz \\
    --config examples/tasks/pictures.toml --out runs/shelves

The data is any set of small grey pictures that fedsieve reads, such as Fashion-MNIST.
"""

import torch
from sklearn.metrics import f1_score
from torch import nn

from fedsieve.common.data import read_dataset
from fedsieve.common.task import Task

CLASSES, SIDE = 10, 12


def pictures(path):
    data = read_dataset(path)
    x = torch.tensor(data.x).float()[:, None]
    return nn.functional.adaptive_avg_pool2d(x / x.max(), SIDE), torch.tensor(
        data.labels.astype(int)
    )


class Shelves(Task):
    def dataset(self, path):
        """A shelf holds one, two or three pictures, so samples differ in length."""
        x, y = pictures(path)
        starts = range(0, len(y) - 2, 3)
        shelves = [slice(start, start + 1 + start // 3 % 3) for start in starts]
        flags = nn.functional.one_hot(y, CLASSES).bool()
        return [(x[shelf].flatten(1), flags[shelf].any(dim=0)) for shelf in shelves]

    def collate(self, samples):
        shelves, labels = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(shelves, batch_first=True), torch.stack(labels)

    def model(self):
        return AnyPicture()

    def metrics(self, model, batches):
        pairs = [(model(shelves) > 0, labels) for shelves, labels in batches]
        found, labels = (torch.cat(part).cpu() for part in zip(*pairs, strict=True))
        return {"micro F1": f1_score(labels, found, average="micro")}


class AnyPicture(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(SIDE**2, 128), nn.ReLU(), nn.Linear(128, CLASSES))

    def forward(self, shelves):
        is_padding = (shelves == 0).all(dim=2, keepdim=True)
        return self.each(shelves).masked_fill(is_padding, -100).amax(dim=1)
