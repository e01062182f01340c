"""Fine-tunes a head on a pretrained text encoder from Hugging Face.

pip install transformers
fedsieve run --config settings.toml --data sms.tsv --out runs/first

The encoder is frozen, so each party runs it once, as it reads its data. Only the head is trained,
sent and audited.
"""

from pathlib import Path

import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

from fedsieve.common.data import Schema

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def dataset(path: Path) -> tuple[torch.Tensor, list[str]]:
    """Each line has a label, a tab and a text."""
    lines = [line.split("\t", 1) for line in path.read_text("utf-8").strip().split("\n")]
    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    # One text at a time, so that copies get the very same features, and so count as copies.
    features = {
        text: encoder(**tokenizer(text, truncation=True, return_tensors="pt"))[0][0].mean(dim=0)
        for text in {text for _, text in lines}
    }
    return torch.stack([features[text] for _, text in lines]), [label for label, _ in lines]


def head(schema: Schema) -> nn.Module:
    return nn.Sequential(nn.Linear(schema.shape[0], 128), nn.ReLU(), nn.Linear(128, schema.outputs))
