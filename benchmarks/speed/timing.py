"""What the rows share."""

import importlib
import importlib.util
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

FASHION = Path("/usr/share/datasets/fashion-mnist")
TRAIN, TEST = (FASHION / f"{part}-images-idx3-ubyte.gz" for part in ("train", "t10k"))
FEDSIEVE = [sys.executable, "-m", "fedsieve.cli"]


def seconds(work: Callable[[], object], budget: float = 1.5) -> float:
    """The median over as many calls as fit the budget. The first counts only if it is alone."""
    times = []
    while sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def command(*arguments: object, **options: object) -> float:
    """The seconds that one fedsieve command takes."""
    start = time.perf_counter()
    result = subprocess.run([*FEDSIEVE, *map(str, arguments)], capture_output=True, **options)
    assert result.returncode in (0, 3), result.stderr.decode()
    return time.perf_counter() - start


def in_process(script: str, *arguments: object, **options: object) -> subprocess.Popen:
    program = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    return subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options)


def result_of(process: subprocess.Popen) -> dict:
    return json.loads(process.communicate()[0].splitlines()[-1])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def byzfl(module: str) -> ModuleType:
    """Without the package's own __init__, which imports torchvision."""
    sys.modules.setdefault(
        "byzfl", importlib.util.module_from_spec(importlib.util.find_spec("byzfl"))
    )
    return importlib.import_module(f"byzfl.{module}")
