"""A causal language model, fine-tuned with LoRA on a file with one text to a line.

pip install transformers peft
fedsieve run --task examples.tasks.language_model:Writer --data notes.txt \\
    --config examples/tasks/language_model.toml --out runs/writer
"""

import math

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from fedsieve.common.task import Task

logging.set_verbosity_error()
logging.disable_progress_bar()


class Writer(Task):
    name, max_tokens = "distilbert/distilgpt2", 64
    evaluation_batch_size = 16  # each token has 50,257 logits

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.name)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def dataset(self, path):
        return [line for line in path.read_text("utf-8").split("\n") if line.strip()]

    def collate(self, texts):
        cut = {"truncation": True, "max_length": self.max_tokens}
        texts = [self.tokenizer.bos_token + text for text in texts]
        return dict(self.tokenizer(texts, padding=True, return_tensors="pt", **cut))

    def pretrained(self):
        return AutoModelForCausalLM.from_pretrained(self.name)

    def model(self):
        layers = ["c_attn", "c_fc", "c_proj"]
        adapters = LoraConfig(r=8, lora_alpha=32, target_modules=layers, fan_in_fan_out=True)
        return get_peft_model(self.pretrained(), adapters)

    def losses(self, model, batch):
        """Each text's mean over its tokens."""
        total, tokens = self._surprise(model, batch)
        return total / tokens

    def metrics(self, model, batches):
        pairs = [[float(part.sum()) for part in self._surprise(model, b)] for b in batches]
        total, tokens = map(sum, zip(*pairs, strict=True))
        return {"perplexity": math.exp(total / tokens)}

    def _surprise(self, model, batch):
        inputs = {key: part[:, :-1] for key, part in batch.items()}
        following, counted = batch["input_ids"][:, 1:], batch["attention_mask"][:, 1:]
        logits = model(**inputs).logits.flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, following.flatten(), reduction="none")
        return (losses.view_as(counted) * counted).sum(dim=1), counted.sum(dim=1)
