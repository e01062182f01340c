"""Time and memory to read and encode a table: python benchmarks/speed/tables.py [TIMES_THE_SIZE]"""

import multiprocessing
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv


def write(folder, size):
    rng, count = np.random.default_rng(0), int(330_000 * size)
    numbers = {f"x{i}": rng.normal(50, 20, count).round(5) for i in range(13)}
    numbers["town"] = rng.choice(["Leeds", "York", "Bath"], count)
    words = rng.zipf(1.3, (int(55_000 * size), 16)) % 9000
    texts = {"text": [" ".join(f"w{chr(97 + w % 26)}{w:o}" for w in row) for row in words]}
    for name, columns in {"numbers": numbers, "text": texts}.items():
        table = pa.table(columns)
        table = table.append_column("label", pa.array(rng.integers(2, size=len(table))))
        pyarrow.csv.write_csv(table, folder / f"{name}.csv")
    (folder / "warm-up.csv").write_text("a,label\n1,0\n2,1\n")


def resident(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1000


def measure(path):
    from fedsieve.common.data import Schema, read_dataset

    read_dataset(path.with_name("warm-up.csv"))
    before, start = resident("VmRSS"), time.process_time()
    data = read_dataset(path)
    Schema.fit(data, ["0", "1"]).encode(data)
    print(
        f"{path.stem}: {path.stat().st_size / 1e6:.0f} MB, {len(data)} rows, "
        f"{time.process_time() - start:.1f} s, peak {resident('VmHWM') - before:.0f} MB"
    )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write(Path(scratch), float([*sys.argv[1:], 1][0]))
        for name in ("numbers", "text"):
            spawn = multiprocessing.get_context("spawn")
            (child := spawn.Process(target=measure, args=[Path(scratch, f"{name}.csv")])).start()
            child.join()
