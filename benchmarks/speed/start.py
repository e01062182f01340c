"""Commands that must answer before torch is imported."""

import subprocess
from functools import partial

from timing import FEDSIEVE, seconds


def main() -> None:
    for flags in (["--help"], ["run", "--out", "unused", "--rounds", "0"]):
        taken = seconds(partial(subprocess.run, [*FEDSIEVE, *flags], capture_output=True))
        print(f"fedsieve {' '.join(flags)}: {taken:.2f} s", flush=True)
