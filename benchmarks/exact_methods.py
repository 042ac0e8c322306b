"""The paper's experiment, and the same for `lean`, a bound on the heads, and low rank."""

from benchmarks import trials
from benchmarks.trials import claimed, figure, median_error, median_queries, successes

SHAPES = [(3, 2), (3, 4), (3, 8), (8, 4)]
LOW_RANK = {"model": {"rank": 4}, "rank": 4}
ROWS = [
    *(("paper", s, p, "", {}) for p in ("digits:180", "float64") for s in SHAPES),
    ("paper", (3, 8), "digits:180", "direct", {"direct": True}),
    ("paper", (8, 4), "digits:180", "bound 6", {"max_heads": 6}),
    ("paper", (16, 4), "digits:180", "rank 4", LOW_RANK),
    ("lean", (3, 8), "digits:180", "", {}),
    ("lean", (8, 4), "digits:180", "", {}),
    ("lean", (8, 4), "digits:60", "", {}),
    ("lean", (8, 4), "digits:180", "biases", {"model": {"bias": True}, "bias": True}),
    ("lean", (16, 4), "digits:180", "rank 4", LOW_RANK),
]


def main() -> None:
    options, everything = trials.arguments(__doc__, models=100), []
    trials.header(
        "method",
        "(d, H)",
        "answers",
        "queries",
        "successes",
        "`recovered`",
        "median error",
        "worst",
    )
    for method, shape, precision, note, settings in ROWS:
        runs = trials.repeat(
            options, trials.random_trial, shape, precision, method=method, **settings
        )
        everything += runs
        name = f"`{method}`" + (f", {note}" if note else "")
        errors = median_error(runs), figure(max(run.error for run in runs))
        counts = median_queries(runs), successes(runs), claimed(runs)
        trials.row([name, shape, precision, *counts, *errors])
    trials.print_false_claims(everything)


if __name__ == "__main__":
    main()
