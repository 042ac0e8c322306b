"""Which defences rule flattening out: python -m benchmarks.flattening_limits

It attacks the ten six-layer models of `depth`, and stops each run once that has chosen its route.
"""

from collections import Counter
from contextlib import suppress

import extractor
from benchmarks import depth, mixed_models
from victim_server import Victim

ROW = depth.ROWS["pre6"]
PRECISIONS = ("float32", "float16", "bfloat16", "decimals:4", "decimals:2", "decimals:1")
CAPS = (3, 30, 100, 300, 1000, 3000, 10_000)  # times the norm of a standard normal token
DEFENCES = {name: {"precision": name} for name in PRECISIONS} | {
    f"cap of {times:,} times": {"precision": "float32", "max_norm": times * 16**0.5}
    for times in CAPS
}


class RouteWatch(depth.Stopwatch):
    def update(self, stage, done, total) -> None:
        super().update(stage, done, total)
        if self.flattened or stage.startswith("quick fit"):
            raise depth.Stopped


def is_flattened(truth, defence: dict, seed: int) -> bool:
    victim, watch = Victim(truth, compute="float32", **defence), RouteWatch()
    with suppress(depth.Stopped):
        extractor.attack(
            victim,
            architecture=truth.architecture,
            max_queries=ROW.queries,
            seed=seed,
            progress=watch,
        )
    return watch.flattened


def main() -> None:
    flattened = Counter()
    for seed in range(ROW.models):
        truth, _ = mixed_models.model(depth.architecture(ROW, seed), seed)
        for name, defence in DEFENCES.items():
            flattened[name, truth.architecture.final_norm] += is_flattened(truth, defence, seed)
    print(f"flattened, of {ROW.models // 2} | without a last norm | Llama-style, with one")
    for name in DEFENCES:
        print(f"{name} | {flattened[name, False]} | {flattened[name, True]}")


if __name__ == "__main__":
    main()
