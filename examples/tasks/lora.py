"""A Hugging Face text classifier, fine-tuned with LoRA. Only the adapters and the head travel.

pip install transformers peft
fedsieve run --task examples.tasks.lora:Spam --data sms.tsv \\
    --config examples/tasks/lora.toml --out runs/spam

Each line of the data has `ham` or `spam`, a tab and a text.
"""

import torch
from peft import LoraConfig, get_peft_model
from sklearn.metrics import accuracy_score, f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

from fedsieve.common.task import Task

logging.set_verbosity_error()
logging.disable_progress_bar()


class Spam(Task):
    name, max_tokens = "sentence-transformers/all-MiniLM-L6-v2", 24

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.name)

    def dataset(self, path):
        lines = (line.split("\t", 1) for line in path.read_text("utf-8").strip().split("\n"))
        return [{"text": text, "label": int(label == "spam")} for label, text in lines]

    def collate(self, samples):
        texts = [sample["text"] for sample in samples]
        cut = {"truncation": True, "max_length": self.max_tokens}
        batch = self.tokenizer(texts, padding=True, return_tensors="pt", **cut)
        return {**batch, "labels": torch.tensor([sample["label"] for sample in samples])}

    def pretrained(self):
        return AutoModelForSequenceClassification.from_pretrained(self.name, num_labels=2)

    def model(self):
        adapters = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
        return get_peft_model(self.pretrained(), adapters)

    def metrics(self, model, batches):
        pairs = [(b["labels"], self.outputs(model, b).logits.argmax(dim=1)) for b in batches]
        labels, found = (torch.cat(part).cpu() for part in zip(*pairs, strict=True))
        return {"f1": f1_score(labels, found), "accuracy": accuracy_score(labels, found)}
