"""What a guard adds to a call, with a mark, the alarm, quotas and rounding.

    python -m benchmarks.guard_cost

The rows are the digits' 64 pixels with a little noise, and the model is a linear classifier.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from scipy.special import softmax
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

from victim_server import Guard

X, RNG = load_digits().data, np.random.default_rng(0)
W = RNG.normal(size=(64, 10)) / 20


def predict(batch):
    return softmax(batch @ W, axis=1)


def timed(guard: Guard, size: int, calls: int) -> None:
    times = []
    for n in range(calls):
        batch = X[RNG.integers(len(X), size=size)] * RNG.normal(1, 0.01, (size, 64))
        started = time.perf_counter()
        predict(batch)
        middle = time.perf_counter()
        guard(batch, client=n % 1000)
        times.append((time.perf_counter() - middle - (middle - started)) / size * 1e6)
    figures = np.mean(times), *np.quantile(times, (0.5, 0.99, 1))
    print(f"{calls:,} batches of {size}: µs a row (mean, median, 99%, worst)", *np.round(figures))


def main() -> None:
    with TemporaryDirectory() as folder, threadpool_limits(1):
        limits = {"quota": 10**7, "client_quota": 10**6, "precision": "decimals:3"}
        guard = Guard(predict, folder, inputs=X, mark=0.02, **limits)
        for size, calls in ((1, 3000), (256, 400), (256, 3600), (1, 3000)):
            timed(guard, size, calls)
            disk = sum(path.stat().st_size for path in Path(folder).iterdir())
            print(f"  memory {psutil.Process().memory_info().rss >> 20} MB, disk {disk >> 20} MB")


if __name__ == "__main__":
    main()
