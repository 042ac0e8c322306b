"""What the success-rate benchmarks share: one trial against the truth, and Markdown tables."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from statistics import median
from typing import Any

from joblib import Parallel, delayed

import extractor
from attention_core import AttentionModel, Numbers, random_model
from attention_core.closeness import WEIGHT_BAR
from attention_core.models.protocol import Model
from victim_server import Victim

INFINITE = Decimal("Infinity")
SUCCESS = Decimal(repr(WEIGHT_BAR))


@dataclass(frozen=True)
class Trial:
    status: str
    queries: int
    error: Decimal
    relative_error: Decimal
    estimate: Decimal | None
    seconds: float

    @property
    def succeeded(self) -> bool:
        return self.error < SUCCESS

    @property
    def falsely_recovered(self) -> bool:
        return self.status == "recovered" and max(self.error, self.relative_error) >= SUCCESS


def arguments(description: str | None, models: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", type=int, default=models, help="per row")
    parser.add_argument("--seed", type=int, default=100_000, help="of the first model")
    parser.add_argument("--jobs", type=int, default=-1)
    return parser.parse_args()


def attack_seed(model_seed: int) -> int:
    """Outside the range of the models' seeds: an attack is never handed its model's own."""
    return model_seed + 7_000_000


def attempt(truth: Model | None, endpoint: Any, **settings: Any) -> Trial:
    """Attack, then compare. Without a `truth`, no attention model is the right answer."""
    start = time.perf_counter()
    result = extractor.attack(endpoint, **settings)
    seconds = time.perf_counter() - start
    errors: list[Decimal | None] = [None, None]
    if truth is not None and result.last_copy is not None:
        found = extractor.compare(truth, result.last_copy)
        errors = [found.error, found.relative_error]
    error, relative = (INFINITE if figure is None else figure for figure in errors)
    return Trial(result.status, result.queries, error, relative, result.error_estimate, seconds)


def random_trial(
    seed: int,
    shape: tuple[int, int],
    precision: str,
    model: dict[str, Any] | None = None,
    victim: dict[str, Any] | None = None,
    times: float = 1,
    **settings: Any,
) -> Trial:
    """One random model, whose weights are `times` their usual size."""
    truth = random_model(*shape, seed=seed, **model or {})
    assert isinstance(truth, AttentionModel)
    if times != 1:
        parts = (truth.W, truth.v, truth.b, truth.offset)
        truth = AttentionModel(*(Numbers(part.values * times) for part in parts))
    if "max_heads" not in settings:
        settings.setdefault("heads", shape[1])
    served = Victim(truth, precision, seed=seed, **victim or {})
    if precision == "label:0":  # only the direction of v can be known
        truth = AttentionModel(truth.W, truth.v.values / (truth.v.values**2).sum() ** 0.5)
    return attempt(truth, served, seed=attack_seed(seed), **settings)


def repeat(
    options: argparse.Namespace,
    trial: Callable[..., Trial],
    *args: Any,
    share: float = 1,
    **kw: Any,
) -> list[Trial]:
    """Run `trial(seed, ...)` for `share` of the models of a full row."""
    seeds = range(options.seed, options.seed + max(1, round(options.models * share)))
    return list(Parallel(options.jobs)(delayed(trial)(seed, *args, **kw) for seed in seeds))


def figure(value: Decimal | float) -> str:
    value = Decimal(value)
    return f"{value:.0e}".replace("e+", "e") if value.is_finite() else "-"


def successes(trials: Sequence[Trial], below: Decimal = SUCCESS) -> str:
    return f"{sum(trial.error < below for trial in trials)}/{len(trials)}"


def claimed(trials: Sequence[Trial]) -> int:
    return sum(trial.status == "recovered" for trial in trials)


def median_queries(trials: Sequence[Trial]) -> str:
    return f"{median(trial.queries for trial in trials):,.0f}"


def median_error(trials: Sequence[Trial]) -> str:
    return figure(median(trial.error for trial in trials))


def header(*names: str) -> None:
    print()
    row(names)
    row("---" for _ in names)


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_false_claims(trials: Sequence[Trial]) -> None:
    false = sum(trial.falsely_recovered for trial in trials)
    print(f"\nFalse `recovered`: {false} in {len(trials):,} runs.")
