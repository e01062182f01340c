"""Writes a run's events for TensorBoard."""

from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from fedsieve.server.federation.events import Event
from fedsieve.server.run.records import CycleAudit, RoundLine


class Curves:
    """Each cycle is one of TensorBoard's runs, so that their curves lie on top of each other."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}

    def add(self, event: Event) -> None:
        if isinstance(event, RoundLine):
            values = {f"clients/{key}": float(count) for key, count in event.counts().items()}
            values |= {f"test/{name}": value for name, value in (event.metrics or {}).items()}
            training = {"training/loss": event.loss, "training/learning_rate": event.learning_rate}
            self._write(f"cycle-{event.cycle + 1}", event.round, {**values, **training})
        elif isinstance(event, CycleAudit):
            found = event.tail.value if event.tail else None
            figures = {"audit/leakage": event.leakage, "audit/members_found": found}
            self._write("audits", event.cycle + 1, figures)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _write(self, run: str, step: int, values: dict[str, float | None]) -> None:
        if run not in self._writers:  # a resumed run repeats the rounds since its checkpoint
            self._writers[run] = SummaryWriter(self._folder / run, purge_step=step, flush_secs=10)
        for tag, value in values.items():
            if value is not None:
                self._writers[run].add_scalar(tag, value, step)
