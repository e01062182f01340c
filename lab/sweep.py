"""Runs a sweep's missing trials in several processes, keeping each outcome as it comes."""

import itertools
import logging
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from fedsieve.common.errors import InputError, RunError
from fedsieve.common.storage.files import FORMAT, write_atomically
from fedsieve.lab.attacks import find_attack
from fedsieve.lab.trial import ANCHOR_ALONE, HONEST_ALONE, Bench, Trial, TrialResult
from fedsieve.server.rules.named import build_rule
from fedsieve.server.run.holdings import fingerprint
from fedsieve.server.run.store import check_unused, differences, read_json


class _Manifest(BaseModel):
    """sweep.json: what all outcomes in a folder share. The lists that are swept may grow."""

    format: int = FORMAT
    settings: dict[str, Any]


def plan(bench: Bench) -> list[Trial]:
    """Every trial, after checking every name, so that none fails hours later."""
    settings = bench.settings
    for attack in settings.attacks:
        find_attack(attack)
    for rule in settings.rules:
        build_rule(rule, clients=settings.clients, faulty=settings.attackers)
    anchors = [bench.split(partition, settings.seeds[0])[0] for partition in settings.partitions]
    pairs = [(HONEST_ALONE, "none"), *([(ANCHOR_ALONE, "none")] if anchors[0] else [])]
    pairs += itertools.product(bench.rules, settings.attacks)
    return [
        Trial(rule=rule, attack=attack, partition=partition, seed=seed)
        for seed, partition, (rule, attack) in itertools.product(
            settings.seeds, settings.partitions, pairs
        )
    ]


def sweep(
    bench: Bench, folder: Path, jobs: int, on_progress: Callable[[int, int], None]
) -> list[TrialResult]:
    trials = list(dict.fromkeys(plan(bench)))
    _claim(bench, folder)
    log = folder / "outcomes.jsonl"
    log.touch()
    os.truncate(log, log.read_bytes().rfind(b"\n") + 1)  # a line that a kill cut short
    done = _read(log)
    missing = [trial for trial in trials if trial not in done]
    context = multiprocessing.get_context("fork")
    taken = context.Value("q", 0)
    workers = [
        context.Process(target=_work, args=(bench, missing, taken, log, os.getpid()), daemon=True)
        for _ in range(min(jobs, len(missing)))
    ]
    for worker in workers:
        worker.start()
    while running := [worker.sentinel for worker in workers if worker.is_alive()]:
        on_progress(log.read_bytes().count(b"\n") - len(done), len(missing))
        wait(running, timeout=1)
    if any(worker.exitcode for worker in workers):
        raise RunError("a trial failed: its message is above. Finished trials are kept.")
    done = _read(log)
    return [done[trial] for trial in trials]


def _work(bench: Bench, trials: list[Trial], taken: Any, log: Path, parent: int) -> None:
    torch.set_num_threads(1)
    logging.getLogger("fedsieve").setLevel(logging.CRITICAL)  # attacks cause rejections galore
    while os.getppid() == parent:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(trials):
            return
        line = bench.run(trials[index]).model_dump_json() + "\n"
        with log.open("a", encoding="utf-8") as file:
            file.write(line)


def _claim(bench: Bench, folder: Path) -> None:
    swept = {"rules", "attacks", "partitions", "seeds", "data", "test"}
    settings = bench.settings.model_dump(mode="json", exclude=swept) | {
        "data": fingerprint(bench.samples.ids, bench.test.ids),
        "largest anchor": max(rule.anchor_size for rule in bench.settings.rules),
    }
    path = folder / "sweep.json"
    if not path.exists():
        check_unused(folder, resume=False)
        write_atomically(path, _Manifest(settings=settings).model_dump_json(indent=2).encode())
    elif changes := list(differences(read_json(path, _Manifest).settings, settings)):
        raise InputError(f"{folder} holds another sweep: {'; '.join(changes)}")


def _read(log: Path) -> dict[Trial, TrialResult]:
    try:
        outcomes = [TrialResult.model_validate_json(line) for line in log.read_bytes().splitlines()]
    except ValidationError as error:
        raise InputError(f"{log} is damaged: {error.errors()[0]['msg']}") from error
    return {Trial.model_validate(dict(outcome)): outcome for outcome in outcomes}
