"""The plain decoder that recovery is timed against: mpmath's `lu_solve`, then `polyroots`."""

import time
from pathlib import Path
from typing import Any

from mpmath import mp

from extractor.run.directory import RunDirectory

DIGITS = 200


def decode_pair(R: list[Any]) -> list[Any]:
    """The r_h from R(1..2H) = P(m) / Q(m), where Q is monic of degree H and P has degree H - 1."""
    H = len(R) // 2
    rows = [[m**k for k in range(H)] + [-y * m**k for k in range(H)] for m, y in enumerate(R, 1)]
    solution = mp.lu_solve(mp.matrix(rows), mp.matrix([y * m**H for m, y in enumerate(R, 1)]))
    Q = [1, *(solution[2 * H - 1 - k] for k in range(H))]
    return sorted(-mp.re(root) for root in mp.polyroots(Q, maxsteps=500, extraprec=100))


def time_stored_pairs(run: Path, heads: int, sample: int | None = None) -> tuple[float, list[Any]]:
    """Seconds to decode all pairs of a `paper` run, and the poles of the pairs that were timed.

    With `sample`, that many evenly spaced pairs are timed, and the time is scaled up. The one-token
    outputs that were not asked come from the recovered model, which spares it deriving them.
    """
    from attention_core import evaluate, load_model

    with RunDirectory(run).held() as folder:
        stored, texts = folder.store.round("paper/pairs"), folder.store.answers("paper/pairs")[1]
    assert stored is not None
    queries, n = stored[0], 2 * heads
    starts = range(1, len(texts), n)
    chosen = list(starts[:: len(starts) // sample] if sample else starts)
    alone = [queries.tokens[queries.last[start : start + 1]] for start in chosen]
    baselines = evaluate(load_model(run / "model.json"), alone, f"digits:{DIGITS}").strings()
    baselines[queries.last[chosen] == queries.last[0]] = texts[0]  # [q_1] was asked
    with mp.workdps(DIGITS):
        began = time.perf_counter()
        poles = [
            decode_pair([mp.mpf(text) - mp.mpf(base) for text in texts[start : start + n]])
            for start, base in zip(chosen, baselines, strict=True)
        ]
        return (time.perf_counter() - began) * len(starts) / len(chosen), poles
