"""A label for each pixel: where in a noisy picture is the object?

fedsieve run --task examples.tasks.segmentation:Outlines --data train-images-idx3-ubyte.gz \\
    --config examples/tasks/pictures.toml --out runs/outlines
"""

import torch
from torch import nn

from examples.tasks.multi_label import pictures
from fedsieve.common.task import Task


class Outlines(Task):
    def dataset(self, path):
        x, _ = pictures(path)
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
        masks = (x[:, 0] > 0.3).long()
        return [{"image": i, "labels": m} for i, m in zip(x + 0.3 * noise, masks, strict=True)]

    def augment(self, sample):
        """The picture and its mask must be flipped together."""
        return {k: part.flip(-1) for k, part in sample.items()} if torch.rand(()) < 0.5 else sample

    def model(self):
        return Segmenter()

    def metrics(self, model, batches):
        both = either = 0
        for batch in batches:
            found, mask = model(batch["image"])["logits"].argmax(dim=1), batch["labels"]
            both, either = both + (found & mask).sum(), either + (found | mask).sum()
        return {"IoU": both / either}


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()
        self.body, self.head = nn.Sequential(*layers), nn.Conv2d(8, 2, 1)

    def forward(self, image):
        features = self.body(image)
        return {"features": features, "logits": self.head(features)}
