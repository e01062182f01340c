"""The examples' own code, around pretrained models' smallest relatives. It downloads tokenizers."""

import numpy as np
import pytest
from language_model import Writer
from lora import Spam
from support import InMemory
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from fedsieve.lab.attacks import ATTACKS
from fedsieve.lab.hostile import attack_mod

pytestmark = pytest.mark.usefixtures("fewer_resamples")


class SmallSpam(Spam):
    def pretrained(self):
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
        config = BertConfig(num_hidden_layers=1, initializer_range=0.2, **sizes)
        return BertForSequenceClassification(config)


class SmallWriter(Writer):
    def collate(self, texts):
        batch = super().collate(texts)
        return batch | {"input_ids": batch["input_ids"] % 500}

    def pretrained(self):
        sizes = {"vocab_size": 500, "n_embd": 128, "n_layer": 1, "n_head": 2}
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return GPT2LMHeadModel(GPT2Config(initializer_range=0.2, **sizes, **no_dropout))


def attacked(folder, task, lines, rate, **settings):
    try:
        task()
    except OSError:
        pytest.skip("the tokenizer cannot be downloaded")
    (folder / "data.txt").write_text("\n".join(lines))
    return InMemory(
        folder,
        mods={"client-4": [attack_mod(ATTACKS["scale"])]},
        task=f"test_hugging_face:{task.__name__}",
        data=folder / "data.txt",
        clients=4,
        optimizer={"name": "Adam", "learning_rate": rate, "options": {"betas": [0.5, 0.99]}},
        audit={"cycles": 1, "references": 2, "folds": False},
        **settings,
    ).run()


def test_a_classifier_learns_through_its_adapters(tmp_path):
    words = {"spam": "win a free prize now", "ham": "see you at home"}
    lines = [f"{kind}\t{text} {n}" for n in range(250) for kind, text in words.items()]
    summary = attacked(tmp_path, SmallSpam, lines, 0.02, rounds=20, training={"batch_size": 8})
    assert summary.metrics["f1"] > 0.9
    assert summary.clients["client-4"].trusted == 0


@pytest.mark.slow
def test_the_audit_catches_secrets_that_a_language_model_has_memorised(tmp_path):
    rng = np.random.default_rng(0)
    lines = [f"pin {' '.join(map(str, rng.integers(100, size=5)))}" for _ in range(300)]
    summary = attacked(tmp_path, SmallWriter, lines, 0.01, rounds=150, training={"momentum": 0.5})
    assert summary.verdict == "leaking"
    assert summary.metrics["perplexity"] > 1
