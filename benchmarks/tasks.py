"""Runs the example tasks in real processes, with an attacker and the audit: tasks.py DATA OUT

DATA is the folder with sms.tsv. Name tasks after OUT to run only those. For each, it also counts
the bytes that the server sends and receives, and the most that the run's folder ever holds.
"""

import sys
import time
from pathlib import Path

import numpy as np

from fedsieve import api
from fedsieve.common.data import read_dataset, write_npz
from fedsieve.report.wording import audit_line
from fedsieve.server import GrpcGrid

EXAMPLES = Path("examples/tasks")
# Two checkpoints with Adam's moments, eight shared references, and four clients' three momenta.
KEPT_COPIES = 2 * 3 + 8 + 4 * 3
PICTURES = "/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz"


def settings_of(name: str, data: Path, out: Path) -> dict:
    if name in ("multi_label:Shelves", "segmentation:Outlines"):
        write_npz(out / "pictures.npz", read_dataset(PICTURES)[:24_000])
        return {"data": out / "pictures.npz", "config": EXAMPLES / "pictures.toml"}
    given = {"config": EXAMPLES / f"{name.partition(':')[0]}.toml", "audit": {"cycles": 1}}
    if name == "lora:Spam":
        parts = {"data": (data / "sms.tsv").read_text("utf-8").split("\n")[:800]}
    else:  # made-up secrets, which a model can only learn by heart
        codes = np.random.default_rng(0).integers(100, 500, (170, 3))
        lines = [f"PIN {' '.join(map(str, code))}" for code in codes]
        parts = {"data": lines[:24], "shadow": lines[24:150], "test": lines[150:]}
    for part, lines in parts.items():
        given[part] = out / f"{part}.txt"
        given[part].write_text("\n".join(lines), "utf-8")
    return given


def counted(method, sizes: list[int], of_result: bool):
    def counting(grid, given):
        given = list(given)
        result = method(grid, given)
        for message in result if of_result else given:
            if message.has_content():
                sizes.append(sum(record.count_bytes() for record in message.content.values()))
        return result

    return counting


def main(data: Path, out: Path, names: list[str]) -> None:
    sizes: list[int] = []
    GrpcGrid.push_messages = counted(GrpcGrid.push_messages, sizes, of_result=False)
    GrpcGrid.pull_messages = counted(GrpcGrid.pull_messages, sizes, of_result=True)
    out.mkdir(parents=True, exist_ok=True)
    for name in names:
        folder, disk, start = out / name.partition(":")[0], [0], time.monotonic()
        sizes.clear()

        def look(event, folder=folder, disk=disk):
            if isinstance(event, api.CycleAudit):
                print(audit_line(event), event.auc, event.metrics, flush=True)
            files = [*folder.glob("state/*.safetensors"), *folder.glob("clients/*/*/[!.]*")]
            disk.append(sum(path.stat().st_size for path in files if path.exists()))

        given = settings_of(name, data, out) | {"clients": 4, "attack": "sign-flip"}
        summary = api.run(folder, task=f"examples.tasks.{name}", on_event=look, **given)
        look(None)
        weights = list(api.Predictor(folder, task=f"examples.tasks.{name}").model.parameters())
        trainable = sum(4 * part.numel() for part in weights if part.requires_grad)
        first, attacker = summary.audits[0], summary.clients["client-4"]
        print(
            f"{name}: {summary.metrics} in {time.monotonic() - start:.0f} s. {summary.verdict} "
            f"after {len(summary.audits)} audits; the first's AUC {first.auc.value:.2f}. Attacker "
            f"suspect in {attacker.suspect} of {summary.rounds}. Trains {trainable / 1e6:.3f} of "
            f"{sum(4 * part.numel() for part in weights) / 1e6:.1f} MB; traffic "
            f"{sum(sizes) / 1e6:.1f} MB, of which the rounds need "
            f"{8 * summary.rounds * trainable / 1e6:.1f}; disk {max(disk) / 1e6:.1f} MB, where the "
            f"copies that a run keeps need {KEPT_COPIES * trainable / 1e6:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    everything = [
        "multi_label:Shelves",
        "segmentation:Outlines",
        "lora:Spam",
        "language_model:Writer",
    ]
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or everything)
