"""The method `layer` by depth and width: python -m benchmarks.depth FILE.jsonl [ROW ...]

Each row's models are the mixed set of `mixed_models`, and the attacker knows their architecture
alone. Each trial is appended to the file, so the benchmark resumes. It ends with the table.
With `--seconds`, a run is stopped at its first copy after that CPU time, and that copy is measured.
"""

import argparse
import math
import resource
import time
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from joblib import delayed

import extractor
from attention_core import Queries
from attention_core.data.ordinary_inputs import standard_inputs, within_caps
from attention_core.metrics.criterion import Criterion
from attention_core.metrics.scoring import score, true_fidelity, true_service_error
from attention_core.models.architecture import Architecture
from benchmarks import journal, mixed_models
from extractor.run.progress import Progress
from victim_server import Victim

ENCODER = {"dim": 16, "heads": 4, "ffn": 32, "residual": True, "norm": "layer"}
LLAMA = {"kv_heads": 2, "bias": False, "causal": True, "rotary": 1e4, "activation": "swiglu"}
LLAMA |= {"norm": "rms", "norm_position": "pre"}
CLASSIFIER = {"input_dim": mixed_models.WIDTH, "positions": mixed_models.LENGTH}
CLASSIFIER |= {"pooling": "mean", "outputs": mixed_models.CLASSES, "link": "softmax"}


@dataclass(frozen=True)
class Row:
    queries: int
    shape: dict = field(default_factory=dict)  # where it differs from `ENCODER`
    precision: str = "float32"
    models: int = 20
    llamas: bool = False  # whether every second model is Llama-style, with a last norm
    max_norm: float | None = None
    told: bool = True  # whether the attacker knows the architecture


def pre_norm(queries: int, layers: int, models: int, shape: dict | None = None, **more) -> Row:
    shape = {"layers": layers, "norm_position": "pre"} | (shape or {})
    return Row(queries, shape, models=models, **more)


ROWS = {
    "encoder": Row(4_000),
    "llama": Row(4_000, LLAMA),
    "two": Row(10_000, {"layers": 2}),
    "three": Row(10_000, {"layers": 3}),
    "four": Row(20_000, {"layers": 4}, models=5),
    "six": Row(40_000, {"layers": 6}, models=5),
    "bfloat16": Row(20_000, {"layers": 2}, "bfloat16"),
    "decimals": Row(20_000, {"layers": 2}, "decimals:2"),
    "pooled": Row(20_000, {"layers": 2} | CLASSIFIER),
    "wide": Row(50_000, {"dim": 64, "ffn": 256}, models=10),
    "pre6": pre_norm(40_000, 6, 10, llamas=True),
    "pre12": pre_norm(100_000, 12, 5),
    "pre24": pre_norm(250_000, 24, 2),
    "pre6-wide": pre_norm(300_000, 6, 2, {"dim": 64, "ffn": 256}),
    "pre6-float16": pre_norm(40_000, 6, 3, llamas=True, precision="float16"),
    "pre6-bfloat16": pre_norm(40_000, 6, 3, llamas=True, precision="bfloat16"),
    "pre6-decimals4": pre_norm(40_000, 6, 3, llamas=True, precision="decimals:4"),
    "pre6-decimals2": pre_norm(40_000, 6, 3, llamas=True, precision="decimals:2"),
    "pre6-capped": pre_norm(40_000, 6, 3, llamas=True, max_norm=3 * 16**0.5),
    "pre6-unknown": pre_norm(60_000, 6, 5, told=False),
}


def architecture(row: Row, seed: int) -> Architecture:
    """Any 20 seeds in a row pair each source with pre- and post-norm, and with ReLU and GELU."""
    position, activation = ("post", "pre")[seed % 2], ("relu", "gelu")[seed // 2 % 2]
    stock = {"norm_position": position, "activation": activation}
    stock["final_norm"] = position == "pre" and "outputs" in row.shape
    stock |= LLAMA | {"final_norm": True} if row.llamas and seed % 2 else {}
    return Architecture.of(ENCODER | stock | row.shape)


class Stopped(BaseException):
    """No handler of the run takes it for a failure of the attack."""


class Stopwatch(Progress):
    """It keeps the latest copy, and the time and the queries at which each came."""

    def __init__(self, limit: float = math.inf) -> None:
        self._started, self._limit, self.copies = time.process_time(), limit, []
        self.flattened = False

    @property
    def seconds(self) -> float:
        return time.process_time() - self._started

    def update(self, stage, done, total) -> None:
        self.flattened |= stage.startswith("flattening/")

    def checkpoint(self, queries, copy) -> None:
        self.copies.append((self.seconds, queries, copy))
        if self.seconds > self._limit:
            raise Stopped


def trial(name: str, seed: int, limit: float) -> dict:
    return {"row": name} | measured(ROWS[name], architecture(ROWS[name], seed), seed, limit)


def measured(row: Row, declared: Architecture, seed: int, limit: float) -> dict:
    truth, own_inputs = mixed_models.model(declared, seed)
    victim = Victim(truth, row.precision, compute="float32", max_norm=row.max_norm)
    watch, result, told = Stopwatch(limit), None, declared if row.told else "infer"
    with suppress(Stopped):
        result = extractor.attack(
            victim, architecture=told, max_queries=row.queries, seed=seed, progress=watch
        )
    seconds, copy = watch.seconds, result.last_copy if result else watch.copies[-1][2]
    conclusion = result.conclusion if result else "stopped"
    pools = (standard_inputs(truth.dim, np.random.default_rng(n)) for n in range(5))
    inputs = within_caps(Queries.concatenate(list(pools)), None, declared.max_length)
    fidelity, inside = true_fidelity(truth, copy, inputs, row.precision), score(truth, copy)
    bar = Criterion().threshold(true_service_error(truth, inputs, row.precision, None, None))
    true = {"weights": inside.passes(), "function": fidelity <= bar, "resisted": fidelity > bar}
    return {
        "seed": seed,
        "source": mixed_models.source_of(seed),
        "norm": declared.norm_position,
        "conclusion": conclusion,
        "flattened": watch.flattened,
        "false_claim": not true.get(conclusion, True),
        "working": true["function"],
        "queries": result.queries_sent if result else watch.copies[-1][1],
        "seconds": seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,  # of its worker
        "fidelity": fidelity,
        "on_its_data": true_fidelity(truth, copy, own_inputs, row.precision),
        "inside": inside.error and float(inside.error),  # None if the sizes differ
        "inside_estimate": result and result.error_estimate and float(result.error_estimate),
        "layers": getattr(copy, "layers", None),
        "exact_architecture": getattr(copy, "architecture", None) == declared,
        "on_the_way": [
            (round(at), true_fidelity(truth, x, inputs, row.precision)) for at, _, x in watch.copies
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--seconds", type=float, default=math.inf)
    args = parser.parse_args()
    keys = [(name, seed) for name in args.rows for seed in args.seeds or range(ROWS[name].models)]
    journal.run(args.path, {key: delayed(trial)(*key, args.seconds) for key in keys})
    measures = ("queries", "fidelity", "on_its_data", "inside", "seconds", "megabytes")
    journal.print_conclusions(journal.records(args.path), measures, ("flattened",))


if __name__ == "__main__":
    main()
