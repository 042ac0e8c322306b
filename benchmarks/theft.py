"""Both kinds of theft, and whether each run's conclusion is true. It needs PyTorch."""

from collections import Counter
from statistics import median

from attention_core import random_model
from benchmarks import trials
from benchmarks.trials import Trial, attack_seed, figure, random_trial
from extractor import CallableEndpoint
from victim_server import Victim

CONCLUSIONS = ("weights", "function", "resisted", "none")


def trained(seed: int, weight_decay: float) -> Trial:
    from benchmarks.torch_victims import HEADS, trained_layer

    truth = trained_layer(seed, weight_decay)
    victim = Victim(truth, "float32", compute="float32")
    settings = {"heads": HEADS, "bias": True, "max_queries": 3000, "seed": attack_seed(seed)}
    return trials.attempt(truth, victim, **settings)


def computed_in_bfloat16(seed: int, diagonal: bool) -> Trial:
    """The endpoint declares nothing, and the truth is the model before its weights are rounded."""
    from benchmarks.torch_victims import diagonal_model, in_bfloat16

    truth = diagonal_model(seed) if diagonal else random_model(8, 4, seed=seed)
    endpoint = CallableEndpoint(in_bfloat16(truth), batched=True)
    settings = {"dim": truth.dim, "heads": truth.heads, "max_queries": 5000}
    return trials.attempt(truth, endpoint, seed=attack_seed(seed), **settings)


def capped(noise: float, budget: int) -> tuple:
    settings = {"victim": {"noise": noise, "max_norm": 1}, "max_queries": budget, "share": 0.5}
    return f"noise {noise}, cap 1, budget {budget:,}", random_trial, ((8, 4), "float32"), settings


TRANSFORMER = {"model": {"ffn": 6}, "victim": {"max_norm": 1}, "transformer": True, "share": 0.2}
ROWS = [
    ("float32", random_trial, ((8, 4), "float32"), {}),
    ("(8, 6), float64", random_trial, ((8, 6), "float64"), {}),
    capped(0.05, 200),
    capped(0.05, 1000),
    capped(0.01, 100_000),
    ("Transformer (4, 2, 6), decimals:2, cap 1", random_trial, ((4, 2), "decimals:2"), TRANSFORMER),
    ("trained, budget 3,000", trained, (0.0,), {"share": 0.5}),
    ("trained with weight decay, budget 3,000", trained, (1e-2,), {"share": 0.5}),
    ("computed in bfloat16, budget 5,000", computed_in_bfloat16, (False,), {}),
    ("(6, 3), diagonal W, computed in bfloat16, budget 5,000", computed_in_bfloat16, (True,), {}),
]


def main() -> None:
    options, everything = trials.arguments(__doc__, models=100, rows=True), []
    trials.header(
        *("endpoint", "weights recovered", "function copied", " / ".join(CONCLUSIONS), "false"),
        *("median queries", "median weight error", "fidelity error (worst)", "estimate within 2×"),
    )
    for name, trial, args, settings in ROWS:
        if options.rows not in name:
            continue
        runs = trials.repeat(options, trial, *args, **settings)
        everything += runs
        said, errors = Counter(run.conclusion for run in runs), [run.fidelity_error for run in runs]
        trials.row(
            [
                *(name, trials.successes(runs), f"{sum(run.copied for run in runs)}/{len(runs)}"),
                " / ".join(str(said[conclusion]) for conclusion in CONCLUSIONS),
                sum(run.false_conclusion for run in runs),
                *(trials.median_queries(runs), f"{median(run.error for run in runs):.2g}"),
                f"{figure(median(errors))} ({figure(max(errors))})",
                sum(run.estimated_well for run in runs),
            ]
        )
    false = sum(run.false_conclusion for run in everything)
    well = sum(run.estimated_well for run in everything)
    print(
        f"\nOf {len(everything):,} runs, {false} concluded falsely; {well:,} estimated within 2×."
    )


if __name__ == "__main__":
    main()
