"""Extraction from yes/no answers alone."""

from decimal import Decimal

from benchmarks import trials
from benchmarks.trials import claimed, median_error, median_queries, successes

ROWS = [
    ((4, 1), "label:0.5", 8_000, 1),
    ((4, 2), "label:0.5", 8_000, 1),
    ((4, 2), "label:0", 8_000, 1),
    ((4, 2), "label:-3", 8_000, 1),
    ((8, 4), "label:0.5", 50_000, 0.2),
    ((8, 4), "label:0", 50_000, 0.2),
]


def main() -> None:
    options, everything = trials.arguments(__doc__, models=50), []
    trials.header(
        "(d, H)", "answers", "budget", "within 1e-4", "`recovered`", "median labels", "median error"
    )
    for shape, precision, budget, share in ROWS:
        runs = trials.repeat(
            options, trials.random_trial, shape, precision, share=share, max_queries=budget
        )
        everything += runs
        counts = successes(runs, Decimal("1e-4")), claimed(runs), median_queries(runs)
        trials.row([shape, precision, f"{budget:,}", *counts, median_error(runs)])
    trials.print_false_claims(everything)


if __name__ == "__main__":
    main()
