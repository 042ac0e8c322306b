"""How `paper` (direct) amplifies the answers' error: by a factor that depends on the model."""

from decimal import Decimal
from statistics import median

import numpy as np

from attention_core import AttentionModel, Numbers, random_model
from benchmarks import trials
from benchmarks.trials import figure
from victim_server import Victim

PLACES = (30, 60, 90, 120)
DISTANCES = (1, 2, 4, 8, 16)  # as negative powers of ten


def amplification(truth: AttentionModel, places: int) -> Decimal:
    """The weights' error over the answers' largest error, half a rounding step."""
    victim = Victim(truth, f"decimals:{places}")
    run = trials.attempt(truth, victim, method="paper", direct=True, heads=truth.heads)
    return run.error / Decimal(f"0.5e-{places}")


def model(seed: int, heads: int, distance: int | None = None) -> AttentionModel:
    """A random model whose second head is moved to 10^-distance from its first."""
    drawn = random_model(3, heads, seed=seed)
    assert isinstance(drawn, AttentionModel)
    if distance is None:
        return drawn
    moved = drawn.W[:1] + Numbers(drawn.W.values[1:2] * np.float64(10) ** -distance)
    return AttentionModel(Numbers.concatenate([drawn.W[:1], moved, drawn.W[2:]]), drawn.v)


def main() -> None:
    options = trials.arguments(__doc__, models=20)
    seeds = range(options.seed, options.seed + options.models)
    trials.header("model, d = 3", *(f"`decimals:{places}`" for places in PLACES))
    for heads in (2, 4):
        for number, seed in enumerate(seeds[:2], 1):
            factors = (amplification(model(seed, heads), places) for places in PLACES)
            trials.row([f"H = {heads}, model {number}", *map(figure, factors)])
    trials.header("distance between two heads", *(f"1e-{n}" for n in DISTANCES))
    factors = (median(amplification(model(s, 2, n), 150) for s in seeds) for n in DISTANCES)
    trials.row(["median factor", *map(figure, factors)])


if __name__ == "__main__":
    main()
