"""Prints the server's resident memory as a long `run` goes on. Linux only."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

ROUNDS, STEP = 10_500, 1000


def resident_mib(pid: int) -> float:
    """Leaves out the libraries' files, which the kernel drops when it likes, hiding any growth."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, digits = Path(name), load_digits()
        np.savez(folder / "digits.npz", x=digits.images, y=digits.target)
        flags = ["--data", "digits.npz", "--rounds", str(ROUNDS), "--no-audit", "--out", "out"]
        command = [sys.executable, "-m", "fedsieve.cli", "run", *flags]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
            log, due = folder / "out" / "rounds.jsonl", STEP
            while due < ROUNDS and server.poll() is None:
                if log.exists() and log.read_bytes().count(b"\n") >= due:
                    print(f"round {due:6}: {resident_mib(server.pid):.1f} MiB", flush=True)
                    due += STEP
                time.sleep(0.2)


if __name__ == "__main__":
    main()
