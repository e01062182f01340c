"""A run's folder."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from fedsieve.common.errors import InputError
from fedsieve.common.settings import ServerSettings
from fedsieve.common.storage.files import (
    Arrays,
    Note,
    cannot_write,
    check_format,
    encode_stored,
    format_of,
    read_stored,
    write_atomically,
)
from fedsieve.server.run.migrations import upgrade_checkpoint
from fedsieve.server.run.records import Manifest, Progress, RoundLine, Summary, count_round
from fedsieve.server.run.setup import Setup

MANIFEST, ROUNDS, SUMMARY = "run.json", "rounds.jsonl", "summary.json"
_CHECKPOINTS = "checkpoint.safetensors", "previous.safetensors"
_SETUP = "state/setup.safetensors"

# Files may move between a run and its resumption: their content is compared instead.
_FREE_TO_CHANGE: dict[str, Any] = {
    "network": True,
    "tensorboard": True,
    "data": True,
    "device": True,
    "init": True,
    "shadow": True,
    "test": True,
    "audit": {"targets"},
}


class RunStore:
    """Opens `folder` for one process. With `resume`, it may hold this same run, at any stage."""

    def __init__(
        self,
        folder: Path,
        settings: ServerSettings,
        setup: Setup,
        data: Mapping[str, str],
        *,
        resume: bool,
    ) -> None:
        self.folder = folder
        self.state = folder / "state"
        self._checkpoint, self._previous = (self.state / name for name in _CHECKPOINTS)
        check_unused(folder, resume=resume)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"cannot use {folder}: {error.strerror}") from error
        try:
            self.manifest = self._claim(settings, data)
            if not (folder / _SETUP).exists() and not (folder / SUMMARY).exists():
                write_atomically(folder / _SETUP, encode_stored(setup, {}), mode=0o600)
        except BaseException:
            os.close(self._lock)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        files = [self.folder / MANIFEST, self.folder / ROUNDS]
        if set(self.folder.rglob("*")) <= {*files, self.state, self.folder / _SETUP}:
            self.discard_state()  # nothing happened, so the folder can be used again
            for path in files:
                path.unlink(missing_ok=True)
        os.close(self._lock)

    def restore(self) -> tuple[Progress, Arrays]:
        """The last checkpoint. Rounds after it are dropped from the log, as they will run again."""
        progress, arrays = Progress(), Arrays()
        if self._checkpoint.exists():
            try:
                progress, arrays = self._read_checkpoint(self._checkpoint)
            except InputError as error:
                if not self._previous.exists():
                    raise
                raise InputError(
                    f"{error}. Move it away and resume again, to go on from the one before."
                ) from error
        elif self._previous.exists():
            progress, arrays = self._read_checkpoint(self._previous)
        with (self.folder / ROUNDS).open("ab") as log:
            if log.tell() < progress.rounds_bytes:
                raise InputError(f"{log.name} is damaged: it lacks rounds that were checkpointed")
            log.truncate(progress.rounds_bytes)
        return progress, arrays

    def checkpoint(self, progress: Progress, arrays: Arrays) -> None:
        with (self.folder / ROUNDS).open("ab") as log:
            os.fsync(log.fileno())
            progress.rounds_bytes = log.tell()
        content = encode_stored(progress, arrays)
        write_atomically(self._checkpoint, content, mode=0o600, previous=self._previous)

    def append(self, line: RoundLine) -> None:
        try:
            with (self.folder / ROUNDS).open("a", encoding="utf-8") as log:
                log.write(line.model_dump_json(exclude_none=True) + "\n")
        except OSError as error:
            raise cannot_write(self.folder / ROUNDS, error) from error

    def finished(self) -> Summary | None:
        return read_summary(self.folder) if (self.folder / SUMMARY).exists() else None

    def finish(self, summary: Summary, model: bytes) -> None:
        write_atomically(self.folder / summary.model_file, model)
        write_atomically(self.folder / SUMMARY, summary.model_dump_json(indent=2).encode())
        self.discard_state()

    def discard_state(self) -> None:
        """It holds the run's secret, and the weights of models that failed their audit."""
        shutil.rmtree(self.state, ignore_errors=True)

    def _read_checkpoint(self, path: Path) -> tuple[Progress, Arrays]:
        progress, arrays = read_stored(path, Progress)
        upgrade_checkpoint(progress, format_of(path), self.manifest.settings)
        return progress, arrays

    def _claim(self, settings: ServerSettings, data: Mapping[str, str]) -> Manifest:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is running in {self.folder}") from None
        manifest = Manifest(
            run=secrets.token_hex(8),
            settings=settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE),
            data=dict(data),
        )
        path = self.folder / MANIFEST
        if not path.exists():
            write_atomically(path, manifest.model_dump_json(indent=2).encode())
            return manifest
        first = read_json(path, Manifest)
        changes = list(differences(first.settings, manifest.settings)) or [
            f"the content of {name} has changed"
            for name in sorted(data)
            if first.data.get(name) != data[name]
        ]
        if changes:
            raise InputError(f"cannot resume {self.folder}: {'; '.join(changes)}")
        return first


def check_unused(folder: Path, *, resume: bool) -> None:
    if not folder.is_dir() or (resume and (folder / MANIFEST).exists()):
        return
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        hint = ", or --resume to go on with its run" if (folder / MANIFEST).exists() else ""
        raise InputError(
            f"{folder} is not empty, and is never overwritten: give another --out{hint}"
        )


def setup_of(folder: Path) -> Setup | None:
    """That of the run in `folder`. None if there is none, or if it has nothing left to decide."""
    if not (folder / MANIFEST).exists():
        return None
    if (folder / _SETUP).exists():
        return read_stored(folder / _SETUP, Setup)[0]
    manifest = read_json(folder / MANIFEST, Manifest)
    if manifest.format < 3:  # its seed served as its secret
        chosen = {
            key: manifest.settings[key] for key in ("model", "rounds", "training", "optimizer")
        }
        return Setup(began_in=manifest.format, began_with=chosen, secret=manifest.settings["seed"])
    checkpointed = any((folder / "state" / name).exists() for name in _CHECKPOINTS)
    if checkpointed and not (folder / SUMMARY).exists():
        raise InputError(f"cannot resume {folder}: {_SETUP}, which holds its secret, is missing")
    return None


def read_summary(folder: Path) -> Summary:
    return read_json(folder / SUMMARY, Summary)


def summary_so_far(folder: Path) -> Summary:
    """Of a run at any stage. One that has not ended is as its last checkpoint left it."""
    if (folder / SUMMARY).exists() or not (folder / MANIFEST).exists():
        return read_summary(folder)
    stored = [path for name in _CHECKPOINTS if (path := folder / "state" / name).exists()]
    progress = read_stored(stored[0], Progress)[0] if stored else Progress()
    rounds, metrics, progress.tallies = 0, None, {}
    for rounds, line in enumerate(read_rounds(folder), 1):  # noqa: B007
        metrics = line.metrics or metrics
        count_round(progress.tallies, line)
    return Summary(
        verdict="running",
        metrics=metrics,
        audits=progress.audits,
        clients=progress.client_summaries({}),
        rounds=rounds,
        unchanged_rounds=progress.unchanged_rounds,
        plan=progress.plan,
        settings=read_json(folder / MANIFEST, Manifest).public_settings,
    )


def read_rounds(folder: Path) -> Iterator[RoundLine]:
    """The whole lines: a running server may be writing the last."""
    try:
        with (folder / ROUNDS).open("rb") as log:
            yield from (RoundLine.model_validate_json(line) for line in log if line.endswith(b"\n"))
    except (OSError, ValidationError) as error:
        raise InputError(f"cannot read {folder / ROUNDS}: {error}") from error


def read_json(path: Path, kind: type[Note]) -> Note:
    try:
        text = path.read_bytes()
        check_format(path, _Versioned.model_validate_json(text).format)
        return kind.model_validate_json(text)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {error.errors()[0]['msg']}") from error


class _Versioned(BaseModel):
    format: int


def differences(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, was in before.items():
        value = now.get(key)
        if isinstance(was, dict) and isinstance(value, dict) and key != "options":
            yield from differences(was, value, f"{prefix}{key}.")
        elif was != value:
            yield f"{prefix}{key} was {was!r} and is now {value!r}"
