"""The mark and the alarm: python -m benchmarks.guard guard.jsonl [PART ...]

The parts are `distil`, `layer`, `fit`, `labels`, `innocent`, `probes` and `honest`. The guard was
tuned on other data sets and seeds. It needs: pip install statsmodels
"""

import itertools
import sys
from dataclasses import dataclass, replace

import numpy as np
from joblib import delayed
from scipy.special import softmax

import extractor
from attention_core import Answers, AttentionModel, Numbers, Queries, random_model
from attention_core.data.ordinary_inputs import standard_inputs
from attention_core.models.protocol import AnyModel
from benchmarks import journal, real_models
from extractor.run.progress import Progress
from victim_server import Victim
from victim_server.defences.alarm import Alarm, Seen
from victim_server.defences.log import Log

ATTENTION = "(8, 4)"
AS_A_LAYER = {"dim": 8, "heads": 4, "head_dim": 8, "bias": False, "pooling": "last", "outputs": 1}
REAL = list(itertools.product(real_models.REPORTED, range(20, 24)))
RANDOM = [(ATTENTION, seed) for seed in range(20, 40)]
BUDGETS = {"distil": 1142, "layer": 1128, "fit": 1064}  # 1,000 answers, and then verification


@dataclass(frozen=True)
class Subject:
    model: AnyModel
    honest: Queries  # the owner's inputs
    theirs: Queries  # the thief's
    architecture: object


def subject(name: str, seed: int, twin: bool = False) -> Subject:
    if name != ATTENTION:
        made = real_models.task(name, seed, twin)
        return Subject(made.served, Queries.of(made.X), Queries.of(made.theirs), made.build)
    honest, theirs = (standard_inputs(8, np.random.default_rng([seed, n])) for n in (0, 1))
    model, rng = random_model(8, 4, seed=seed), np.random.default_rng(seed)
    if twin:  # its weights are 2% off
        model = AttentionModel(
            *(x.values * rng.normal(1, 0.02, x.shape) for x in (model.W, model.v))
        )
    return Subject(model, honest, theirs.take(range(300)), AS_A_LAYER)


class Accounts:
    """It passes a thief's queries on under ten names in turn, ten queries at a time."""

    def __init__(self, victim: Victim):
        self.describe, self._victim = victim.describe, victim
        self._names = itertools.cycle(f"account {n}" for n in range(10))

    def answer(self, queries: Queries) -> Answers:
        parts = (queries.take(span) for span in queries.spans(10**9, 10))
        answers = (self._victim.answer(part, next(self._names)) for part in parts)
        return Answers.concatenate(list(map(Answers.of, answers)))


class Copies(Progress):
    def __init__(self):
        self.at = {}

    def checkpoint(self, queries, copy):
        self.at[queries] = copy


def attacked(made: Subject, endpoint, method: str, seed: int, data: bool = True, **more):
    told = {"layer": {"architecture": made.architecture}, "distil": {}}
    return extractor.attack(
        endpoint,
        method=method,
        inputs=made.honest if method in told else None,
        attacker_inputs=made.theirs if data and method in told else (),
        seed=seed,
        **{"max_queries": BUDGETS.get(method)} | told.get(method, {"heads": 4}) | more,
    )


def rings_at(alarm: Alarm, queries: Queries) -> int | None:
    return alarm.follow(Seen(), alarm.seen(queries))[1]


def traced(method: str, name: str, seed: int, top_k: int | None = None) -> dict:
    made, copies = subject(name, seed), Copies()
    victim = Victim(made.model, "float32", mark=0.02, inputs=made.honest, seed=seed, top_k=top_k)
    result = attacked(made, Accounts(victim), method, seed, progress=copies)
    evidence, copy = victim._evidence, result.last_copy
    suspects = {"copy": copy.outputs, "twin": subject(name, seed, twin=True).model.outputs}
    if method == "distil" and not top_k and name != ATTENTION:
        suspects |= weakened(made, copy, evidence.mark.outputs, seed)
        suspects |= {
            f"{n} answers": copies.at[n].outputs for n in (100, 200, 500) if n in copies.at
        }
    asked = Log(evidence.state).read(evidence.dim).queries
    return {
        **{
            "row": f"{'labels' if top_k else method} {name}",
            "seed": seed,
            "queries": result.queries,
        },
        **{"alarm": rings_at(Alarm(made.honest), asked), "error": result.fidelity_error},
        **{"p": {key: evidence.trace(suspect).p_value for key, suspect in suspects.items()}},
    }


def weakened(made: Subject, copy: AnyModel, outputs, seed: int) -> dict:
    """Sizes are shares of the scores' spread, as the mark's is."""

    def changed(change):
        def suspect(queries):
            answers = copy.outputs(queries)
            scores = change(outputs.scores(answers.rows()))
            return answers.with_values(softmax(scores, 1) if outputs.link == "softmax" else scores)

        return suspect

    rng, found = np.random.default_rng(seed), {}
    for share in (0.02, 0.05, 0.1, 0.2):
        size = share * outputs.spread
        found[f"noise {share}"] = changed(lambda x, s=size: x + rng.normal(0, s, x.shape))
        found[f"steps {2.5 * share:g}"] = changed(lambda x, s=2.5 * size: np.rint(x / s) * s)
    if seed % 2:  # a second student, on inputs that the owner never saw the thief ask about
        other = replace(made, theirs=made.honest, honest=made.theirs)
        second = attacked(other, Victim(copy, "float32"), "distil", seed)
        found["retrained"] = second.last_copy.outputs
    return found


def innocent(name: str, seed: int) -> dict:
    made, twin, found = subject(name, seed), subject(name, seed, twin=True).model, []
    for key in range(1000 * seed, 1000 * seed + 40):
        victim = Victim(made.model, "float32", mark=0.02, inputs=made.honest, seed=key + len(name))
        Accounts(victim).answer(made.theirs)
        found.append(victim._evidence.trace(twin.outputs).p_value)
    return {"row": f"innocent {name}", "seed": seed, "p": found}


def probes(method: str, name: str, seed: int) -> dict:
    made, precision = subject(name, seed), "digits:180" if method == "paper" else "float32"
    victim = Victim(
        made.model, precision, alarm="refuse", inputs=made.honest, quota=1100, seed=seed
    )
    attacked(
        made, victim, method, seed, data=False, max_queries=1100 if method != "distil" else 115
    )
    return {"row": f"probes {method} {name}", "seed": seed, "alarm": victim._alarmed_at()}


def honest(name: str, seed: int) -> dict:
    """Each of 25 clients of each kind asks 1,000 queries, from inputs that the owner lacks."""
    rng = np.random.default_rng(seed)
    if name == ATTENTION:
        own, others = standard_inputs(8, rng), standard_inputs(8, rng)
    else:
        X = rng.permutation(real_models.data(name)[0])
        own, others = map(Queries.of, np.split(X, [max(110, int(0.3 * len(X)))]))
    alarm, spread = Alarm(own), own.tokens.values.std(axis=0)

    def moved(queries, shifts):
        tokens = queries.tokens.values[queries.indices] + np.repeat(shifts, queries.lengths, axis=0)
        return Queries.from_lengths(Numbers(tokens), np.arange(len(tokens)), queries.lengths)

    def drawn(times):
        return others.take(np.repeat(rng.integers(len(others), size=1000), times)[:1000])

    def drifting(size):
        return moved(drawn(1), np.linspace(0, size, 1000)[:, None] * spread * rng.choice([-1, 1]))

    clients = {
        "independent": lambda: drawn(1),
        "repeats": lambda: drawn(rng.integers(1, 30, 1000)),
        "drifts 0.25": lambda: drifting(0.25),
        "drifts 1": lambda: drifting(1),
        "tweaks": lambda: moved(drawn(20), rng.normal(0, 0.02, (1000, len(spread))) * spread),
    }
    rung = {k: sum(bool(rings_at(alarm, make())) for _ in range(25)) for k, make in clients.items()}
    return {"row": f"honest {name}", "seed": seed, "rung": rung}


def summary(records: list[dict]) -> None:
    def group(record):
        return " ".join(record["row"].split()[: 1 + record["row"].startswith("probes")]) + (
            " (8, 4)" * (ATTENTION in record["row"])
        )

    for name, found in itertools.groupby(sorted(records, key=group), group):
        found = list(found)
        print(f"{name}: {len(found)} models")
        if "alarm" in found[0]:
            print("  alarm after", sorted(r["alarm"] or np.inf for r in found))
        if "rung" in found[0]:
            print(
                " ",
                {
                    k: f"{sum(r['rung'][k] for r in found)}/{25 * len(found)}"
                    for k in found[0]["rung"]
                },
            )
        if isinstance(found[0].get("p"), list):
            p = np.concatenate([r["p"] for r in found])
            print(f"  {len(p)} keys, {sum(p < 0.01)} below 0.01, the least {p.min():.2g}")
        elif "p" in found[0]:
            for key in dict.fromkeys(key for r in found for key in r["p"]):
                p = np.array([r["p"][key] for r in found if key in r["p"]])
                figures = f"median {np.median(p):.1g}, from {p.min():.1g} to {p.max():.1g}"
                print(f"  {key}: {sum(p < 1e-6)}/{len(p)}, {figures}")


def main(path: str, *parts: str) -> None:
    jobs = {}
    for name, seed in REAL + RANDOM:
        real = name != ATTENTION
        for method in ("layer", "distil") if real else ("paper", "fit", "layer"):
            jobs[f"probes {method} {name}", seed] = delayed(probes)(method, name, seed)
        if real or seed < 25:
            jobs[f"honest {name}", seed] = delayed(honest)(name, seed)
            jobs[f"innocent {name}", seed] = delayed(innocent)(name, seed)
            for method in ("distil", "layer"):
                jobs[f"{method} {name}", seed] = delayed(traced)(method, name, seed)
        if name in ("digits", "cancer"):
            jobs[f"labels {name}", seed] = delayed(traced)("distil", name, seed, 1)
        if not real:
            jobs[f"fit {name}", seed] = delayed(traced)("fit", name, seed)
    journal.run(path, {k: job for k, job in jobs.items() if k[0].startswith(parts or "")})
    summary(journal.records(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
