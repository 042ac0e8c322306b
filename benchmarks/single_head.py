"""`single` and `sensing` on random one-head models, and on models that they must not accept.

    python -m benchmarks.single_head [single] [noise] [sensing] [traps] [--models N] [--seed S]

A success is a result that says `recovered`, with a true error below 1e-2. Without --seed, the
models are new on every run.
"""

import argparse
import secrets
from statistics import median

import numpy as np

import extractor
from attention_core.models.attention import AttentionModel
from attention_core.models.random import random_model
from benchmarks.trials import attack_seed
from victim_server import Victim

COLUMNS = ("successes", "falsely recovered", "queries", "median error", "error / estimate")


def sparse_model(d, seed):
    model = random_model(d, 1, seed=seed)
    return AttentionModel(model.W, model.v.values * (np.arange(d) == seed % d))


def trials(seeds, make_model, precision, noise=None, **settings):
    """The figures under COLUMNS, and the median error."""
    successes, false, queries, errors, ratios = 0, 0, set(), [], []
    for seed in seeds:
        model = make_model(seed)
        victim = Victim(model, precision, noise=noise, seed=seed)
        result = extractor.attack(victim, heads=1, seed=attack_seed(seed), **settings)
        error = extractor.compare(model, result.model).error if result.model else None
        right = error is not None and error < 1e-2
        successes += result.status == "recovered" and right
        false += result.status == "recovered" and not right
        queries.add(result.queries)
        if error is not None:
            errors.append(error)
            ratios.append(float(error / result.error_estimate))
    cells = [f"{successes}/{len(seeds)}", false, " or ".join(f"{n:,}" for n in sorted(queries))]
    if not errors:
        return [*cells, "-", "-"], None
    middle = median(errors)
    return [*cells, f"{middle:.1e}", f"{min(ratios):.2f} to {max(ratios):.2f}"], float(middle)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def single(seeds):
    header("d", "v", "answers", *COLUMNS)
    for d, sparse, precision in [
        (1, False, "digits:180"),
        (8, False, "digits:180"),
        (8, True, "digits:180"),
        (32, False, "digits:180"),
        (8, False, "float64"),
        (8, False, "float32"),
        (8, False, "float16"),
    ]:

        def make(seed, d=d, sparse=sparse):
            return sparse_model(d, seed) if sparse else random_model(d, 1, seed=seed)

        cells, _ = trials(seeds, make, precision, method="single")
        row(d, "one entry" if sparse else "dense", precision, *cells)


def noise(seeds):
    header("noise", *COLUMNS, "error / noise")
    levels, errors = [1e-11, 1e-9, 1e-7, 1e-5, 1e-3], []
    for level in levels:
        cells, error = trials(
            seeds,
            lambda seed: random_model(8, 1, seed=seed),
            "float64",
            level,
            method="single",
            weight_bound=3,
        )
        errors.append(error)
        row(f"{level:.0e}", *cells, f"{error / level:.1f}")
    slope = np.polyfit(np.log(levels), np.log(errors), 1)[0]
    print(f"\nSlope of log error against log noise: {slope:.3f}")


def sensing(seeds):
    header("d", "r", "answers", *COLUMNS)
    for d, r, precision in [(32, 2, "digits:180"), (32, 2, "float32"), (16, 1, "float64")]:

        def make(seed, d=d, r=r):
            return random_model(d, 1, rank=r, seed=seed)

        row(d, r, precision, *trials(seeds, make, precision, method="sensing", rank=r)[0])


def traps(seeds):
    header("method", "victim", "answers", "runs", "recovered")
    for method, name, shape, settings in [
        ("single", "two heads", {"heads": 2}, {}),
        ("single", "biases", {"heads": 1, "bias": True}, {}),
        ("sensing", "two heads of rank 1", {"heads": 2, "rank": 1}, {"rank": 2}),
        ("sensing", "rank 3, --rank 2", {"heads": 1, "rank": 3}, {"rank": 2}),
    ]:
        for precision in ("digits:180", "float32"):
            victims = (Victim(random_model(12, **shape, seed=seed), precision) for seed in seeds)
            results = [extractor.attack(v, heads=1, method=method, **settings) for v in victims]
            row(method, name, precision, len(seeds), sum(r.status == "recovered" for r in results))


def main():
    tables = {table.__name__: table for table in (single, noise, sensing, traps)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(tables)}; by default all")
    parser.add_argument("--models", type=int, default=20, help="per row")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9))
    options = parser.parse_args()
    for name in set(options.tables) - set(tables):
        parser.error(f"unknown table {name}")
    print(f"Seed {options.seed}")
    for name in options.tables or tables:
        tables[name](range(options.seed, options.seed + options.models))


if __name__ == "__main__":
    main()
