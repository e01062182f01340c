"""32-bit and 16-bit transfers, in a network namespace whose loopback is held to 200 Mbit/s."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from timing import FEDSIEVE, TEST, TRAIN

SHAPE = (
    "ip link set lo up mtu 9000; tc qdisc add dev lo root tbf rate 200mbit burst 256k latency 1s"
)


def main() -> None:
    for bits in (32, 16):
        with tempfile.TemporaryDirectory() as name:
            config, out = Path(name, "run.toml"), Path(name, "out")
            config.write_text(f'data = "{TRAIN}"\ntest = "{TEST}"\ntraining.bits = {bits}')
            run = [
                *FEDSIEVE,
                "run",
                "--config",
                config,
                "--model=mlp",
                "--rounds=200",
                "--no-audit",
            ]
            shaped = [
                "unshare",
                "--map-root-user",
                "--net",
                "sh",
                "-ec",
                f'{SHAPE}; exec "$@"',
                "sh",
            ]
            start = time.perf_counter()
            subprocess.run([*shaped, *run, "--out", out], check=True, stdout=subprocess.DEVNULL)
            accuracy = json.loads((out / "summary.json").read_text())["accuracy"]
            print(
                f"{bits} bits: {time.perf_counter() - start:.1f} s, accuracy {accuracy:.2%}",
                flush=True,
            )
