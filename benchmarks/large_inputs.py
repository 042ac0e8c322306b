"""The time and memory that reading --inputs takes: python -m benchmarks.large_inputs

Each file is read, sampled and split in a new process. It needs 1 GB of free disk.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

READ = """import sys, time
from attention_core import InputError
from attention_core.models.data_flags import DataFlags
started = time.perf_counter()
try:
    DataFlags(sys.argv[1]).read().split(halve=True)
    outcome = "read"
except InputError:
    outcome = "refused"
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(f"{outcome} in {time.perf_counter() - started:.2f} s and {int(peak) / 1024:.0f} MB")
"""


def measure(path: Path, what: str) -> None:
    done = subprocess.run([sys.executable, "-c", READ, path], capture_output=True, text=True)
    print(
        f"{what}, {path.name}, {path.stat().st_size / 2**20:.1f} MB: {done.stdout}{done.stderr}",
        end="",
    )
    path.unlink()


def main() -> None:
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as name:
        folder = Path(name)
        for rows in (3000, 30_000, 300_000, 3_000_000):
            frame = pd.DataFrame(rng.normal(size=(rows, 20)).round(5)).add_prefix("x")
            frame = frame.assign(kind=rng.choice(list("abcde"), rows))
            frame.to_csv(folder / "rows.csv", index=False)
            frame.to_parquet(folder / "rows.parquet")
            np.save(folder / "rows.npy", frame.iloc[:, :20].to_numpy().copy())
            for suffix in ("csv", "parquet", "npy"):
                measure(folder / f"rows.{suffix}", f"{rows:,} rows")
        for shape in ((4,), (32, 8), (3, 224, 224)):
            count = 2**28 // np.prod(shape)
            np.save(folder / "large.npy", rng.random((count, *shape), np.float32))
            measure(folder / "large.npy", f"{count:,} inputs of shape {shape}")


if __name__ == "__main__":
    main()
