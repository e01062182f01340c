"""Turns the SMS Spam Collection into hashed word counts: python benchmarks/hash_sms.py sms.tsv"""

import sys
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

lines = sorted(set(Path(sys.argv[1]).read_text("utf-8").strip().split("\n")))
shuffled = np.random.default_rng(0).permutation(lines)
labels, texts = np.array([line.split("\t", 1) for line in shuffled]).T
words = HashingVectorizer(n_features=1024, binary=True, norm=None).transform(texts).toarray()
out = Path("runs", "sms")
out.mkdir(parents=True, exist_ok=True)
np.savez(out / "test.npz", x=words[:1000], y=labels[:1000])
np.savez(out / "train.npz", x=words[1000:], y=labels[1000:])
