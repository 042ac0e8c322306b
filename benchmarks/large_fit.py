"""Models too large for one joint fit, against noise with a norm cap and noise with biases."""

from statistics import median

from benchmarks import trials

SHAPE = (30, 3)  # 2,790 unknowns without biases
# A row's name, whether the model has biases, the defences, and the budget.
ROWS = (
    ("noise 0.003, cap 2", False, {"noise": 0.003, "max_norm": 2}, 300_000),
    ("noise 0.01, cap 1", False, {"noise": 0.01, "max_norm": 1}, 50_000),
    ("noise 0.1, biases", True, {"noise": 0.1}, 100_000),
)


def main() -> None:
    options = trials.arguments(__doc__, models=2)
    trials.header(
        f"{SHAPE}, float32", "budget", "`recovered`", "median queries", "median error", "seconds"
    )
    everything = []
    for name, bias, victim, budget in ROWS:
        runs = trials.repeat(
            options,
            trials.random_trial,
            SHAPE,
            "float32",
            {"bias": bias},
            victim,
            method="fit",
            bias=bias,
            max_queries=budget,
        )
        everything += runs
        claimed = f"{trials.claimed(runs)}/{len(runs)}"
        queries, error = trials.median_queries(runs), trials.median_error(runs)
        seconds = f"{median(run.seconds for run in runs):.0f}"
        trials.row((name, f"{budget:,}", claimed, queries, error, seconds))
    trials.print_false_claims(everything)


if __name__ == "__main__":
    main()
