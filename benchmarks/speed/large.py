"""Large models through `fedsieve run`. It needs CUDA and 100 GiB, so it runs only if named."""

import json
import tempfile
from pathlib import Path

import numpy as np
from timing import command
from torch import nn


def deep(schema):
    """0.6 million parameters, in convolutions that keep a processor busy."""
    layers = [nn.Conv2d(3, 128, 3, padding=1)]
    for _ in range(4):
        layers += [nn.GroupNorm(8, 128), nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 2))


def huge(schema):
    """553 million parameters."""
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 180_000), nn.ReLU(), nn.Linear(180_000, 2))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        rng, folder = np.random.default_rng(0), Path(name)
        y = rng.integers(2, size=2000)
        x = rng.normal(size=(2000, 3, 32, 32)) + 0.2 * y[:, None, None, None]
        np.savez(folder / "data.npz", x=x.astype("f4"), y=y)
        config = (
            "clients = 3\noptimizer.learning_rate = %g\naudit.cycles = 1\nnetwork.deadline = 600"
        )
        for model, device, rate, flags in [
            ("deep", "cuda", 0.03, ["--rounds=30"]),
            ("deep", "cpu", 0.03, ["--rounds=30"]),
            ("huge", "cuda", 0.001, ["--rounds=2", "--no-audit"]),
        ]:
            (folder / "run.toml").write_text(config % rate)
            out = folder / f"{model}-{device}"
            flags += [
                f"--data={folder / 'data.npz'}",
                f"--config={folder / 'run.toml'}",
                f"--out={out}",
            ]
            flags += [f"--model=large:{model}", f"--device={device}"]
            seconds = command("run", *flags, cwd=Path(__file__).parent)
            accuracy = json.loads((out / "summary.json").read_text())["accuracy"]
            print(f"{model} on {device}: {seconds:.0f} s, accuracy {accuracy:.1%}", flush=True)
