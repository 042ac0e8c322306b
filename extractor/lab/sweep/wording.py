"""A sweep's findings in words, shared by the page and the terminal. No defence is called safe."""

import math
from collections.abc import Sequence

from attacks.fit import MOST_JOINT_UNKNOWNS
from attacks.methods import adapts
from attention_core.closeness import WEIGHT_BAR
from extractor.lab.sweep.findings import Finding, Tally
from extractor.lab.sweep.records import DefenceSettings, HonestCost

_NEAR_MISS = 10 * WEIGHT_BAR
_FEW_TRIALS = 20
_SMALL_BUDGET = 10  # queries per unknown


def figure(value: float | None) -> str:
    """Two digits of an error."""
    if value is None or math.isinf(value):
        return "no copy"
    if not value or 0.01 <= value < 100:
        return f"{value:.2g}"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")


def share(value: float) -> str:
    """A relative error, in per cent while that is readable."""
    if value < 1e-4:
        return figure(value)
    return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%"


def success(tally: Tally) -> str:
    low, high = tally.interval
    return f"{tally.successes}/{len(tally.judged)} ({100 * low:.0f}-{100 * high:.0f}%)"


def honest_error(cost: HonestCost | None) -> str:
    """The output error alone, for a narrow column."""
    if cost is None or cost.error is None or cost.error_within_caps is None:
        return "refused" if cost else "not measured"
    within = f" ({share(cost.error_within_caps)} within caps)" if cost.altered else ""
    return share(cost.error) + within


def honest_cost(defence: DefenceSettings, cost: HonestCost | None) -> str:
    """All that honest users lose."""
    if cost is None:
        parts = ["output error not measured yet"]
    elif cost.error is None or cost.error_within_caps is None:
        parts = [f"ordinary inputs are refused ({cost.refusal})"]
    elif cost.altered:
        parts = [
            f"{share(cost.error_within_caps)} output error on inputs within the caps",
            f"{share(cost.error)} on ordinary inputs, {cost.altered:.0%} of which must be "
            "shrunk or cut",
        ]
    else:
        parts = [f"{share(cost.error)} output error"]
    if defence.precision.startswith("label"):
        parts.append("answers are only yes or no")
    if defence.quota is not None:
        parts.append(f"no answers after {defence.quota:,} queries")
    if defence.rate:
        parts.append(f"at most {defence.rate:g} queries a second")
    return "; ".join(parts)


def delay(finding: Finding) -> str:
    """How long a rate limit makes the attack take."""
    if not (finding.defence.rate and finding.attack and finding.attack.queries):
        return ""
    return f" (about {finding.attack.queries / finding.defence.rate:,.0f} s at its rate limit)"


def notes(tally: Tally) -> str:
    """The trials of a cell that its success rate does not tell of."""
    counts = {
        "claimed falsely": tally.false_claims,
        "not applicable": tally.count("not applicable"),
        "crashed": tally.count("error"),
        "still to run": tally.pending,
    }
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count)


def outcome(finding: Finding) -> str:
    """What happened to one defence, in a sentence or two."""
    attack = finding.attack
    if attack is None:
        return f"Inconclusive: {_why_inconclusive(finding)}."
    if finding.limit is None:
        return (
            f"Extracted by {attack.method} in {attack.successes} of {len(attack.judged)} trials, "
            f"with a median of {attack.queries:,} queries{delay(finding)}."
        )
    tried = [t for t in finding.tallies if t.judged and t.cell.budget >= finding.limit]
    methods = ", ".join(dict.fromkeys(tally.cell.method for tally in tried))
    text = f"Not extracted within {finding.limit:,} queries by these methods: {methods}."
    closest = min(finding.tallies, key=lambda tally: tally.error)
    if closest.error < _NEAR_MISS:
        text += f" It is a near miss: the copies' median error is only {figure(closest.error)}."
    elif closest.error < math.inf:
        text += f" The copies' median error is {figure(closest.error)}."
    if attack.queries is not None and attack.queries < finding.limit / 2:
        text += f" The attack gave up after a median of {attack.queries:,} queries."
    return text


def answer(findings: Sequence[Finding]) -> list[str]:
    """The paragraphs with which a report on one shape of model opens."""
    fell = [f for f in findings if f.verdict in ("extracted", "sometimes extracted")]
    held = [f for f in findings if f.verdict == "not extracted"]
    unknown = len(findings) - len(fell) - len(held)
    if len(findings) == 1:
        only = findings[0]
        cost = honest_cost(only.defence, only.cost)
        return [f"{only.name}: {outcome(only)} Cost to honest users: {cost}."]
    opening = f"The model was extracted through {len(fell)} of the {len(findings)} defences."
    if partly := sum(f.verdict == "sometimes extracted" for f in findings):
        opening += f" For {partly} of those, only some trials succeeded."
    if unknown:
        opening += f" For {unknown}, the sweep is inconclusive."
    paragraphs = [opening]
    rounding = [f for f in findings if not f.defence.besides_precision()]
    if len(rounding) > 1 and (broken := [f for f in rounding if f in fell]):
        queries = [f.attack.queries or 0 for f in broken if f.attack]
        lead = "Rounding alone did not stop it: " if len(broken) == len(rounding) else ""
        span = " to ".join(f"{n:,}" for n in sorted({min(queries), max(queries)}))
        text = f"{lead}answers at {_listed([str(f.defence) for f in broken])} gave it away"
        paragraphs.append(f"{text[0].upper()}{text[1:]}, in {span} queries.")
    paragraphs += [
        f"{f.name}: {outcome(f)} Cost to honest users: {honest_cost(f.defence, f.cost)}."
        for f in held
    ]
    return paragraphs


def warnings(findings: Sequence[Finding], tallies: Sequence[Tally]) -> list[str]:
    """The ways in which this sweep could mislead."""
    found = []
    if pending := sum(tally.pending for tally in tallies):
        found.append(f"The sweep is unfinished: {pending:,} trials remain. Its command resumes it.")
    if crashes := [t for tally in tallies for t in tally.trials if t.outcome == "error"]:
        found.append(
            f"{len(crashes):,} trials crashed and count for neither side; the sweep's command "
            f"tries them again. The first, {crashes[0].cell}: {crashes[0].reason}"
        )
    if claims := sum(tally.false_claims for tally in tallies):
        found.append(f"In {claims:,} trials the attack said `recovered`, and the truth disagrees.")
    if weak := [f for f in findings if f.verdict != "extracted" and _only_weak(f)]:
        found.append(
            f"Only weak methods ran against {_names(weak)}. Their failure says little about a "
            "defence: add fit or auto."
        )
    held = [f for f in findings if f.attack and f.limit is not None]
    if small := [
        f for f in held if f.attack and f.attack.cell.budget < _SMALL_BUDGET * f.shape.unknowns
    ]:
        found.append(
            f"The budget against {_names(small)} is below {_SMALL_BUDGET} queries per unknown "
            "weight, so the budget may be what stopped the attack."
        )
    if exact := [f for f in held if not (f.defence.noise or f.defence.input_precision)]:
        found.append(
            f"Without noise or input rounding, bisection can read answers to any precision, so "
            f"expect a larger budget or a better attack to get past {_names(exact)}."
        )
    if hard := [f for f in held if f.shape.ffn or f.shape.unknowns > MOST_JOINT_UNKNOWNS]:
        found.append(
            f"These attacks adapt less well to Transformers and to models of over "
            f"{MOST_JOINT_UNKNOWNS:,} weights. Try a small attention model too: {_names(hard)}."
        )
    if quotas := [f for f in held if f.limit == f.defence.quota]:
        found.append(f"A quota binds one client only; several could pool theirs: {_names(quotas)}.")
    if few := [f.attack for f in held if f.attack and len(f.attack.judged) < _FEW_TRIALS]:
        least = min(few, key=lambda tally: len(tally.judged))
        found.append(
            f"No success in {len(least.judged)} trials still allows a success rate of up to "
            f"{least.interval[1]:.0%}. Raise --models before relying on it."
        )
    return found


def _only_weak(finding: Finding) -> bool:
    waiting = [t.cell.method for t in finding.tallies if t.pending or t.count("error")]
    return bool(finding.methods) and not any(map(adapts, [*finding.methods, *waiting]))


def _why_inconclusive(finding: Finding) -> str:
    if any(tally.count("error") for tally in finding.tallies):
        return "some trials crashed"
    if any(tally.pending for tally in finding.tallies):
        return "its trials are not finished"
    if _only_weak(finding):
        return f"only weak methods ran ({', '.join(finding.methods)})"
    reasons = (t.reason for x in finding.tallies for t in x.trials if t.outcome == "not applicable")
    return f"the methods do not apply ({next(reasons, None)})"


def _names(findings: Sequence[Finding]) -> str:
    names = list(dict.fromkeys(finding.name for finding in findings))
    return _listed(names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} more"])


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
