"""Which attacks an audit runs.

An attack plans for its budget, so a large budget says little of how few queries would do. Each
setting's price is therefore bracketed by attacks with several budgets: up until one gets a working
copy, and then down. Only today's setting and the dearest ones so far are refined, because a setting
that has fallen cheaply cannot win. The winner gets a quota well below its price, and is attacked
within that quota with fresh seeds. Each success there lowers the quota again.

The search depends only on the results of its attacks, so it resumes by replaying the stored ones.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from attention_core.data.defence_settings import DefenceSettings
from attention_core.numbers.precision import Precision
from extractor.lab.audit.choices import rounded
from extractor.lab.audit.records import Attempt, Order, Setting
from extractor.lab.sweep.records import Shape

Attacker = Callable[[str, list[Order]], list[Attempt]]  # it is told what they are for

MARGIN = 0.5  # of the price: other seeds are luckier, and our attacks spend queries on calibration
NEAR = 1.5  # times the bar: a copy this close may pass it with another seed,
_BEFORE_NEAR = 0.75  # so the quota stays below this share of its queries too
_AS_DEAR = 0.85  # of the highest price: within the scatter of prices, the users' cost decides
_EXACT_DIGITS = 15  # from here on, `auto` may take an exact method
_CLIMB = 4
_LEAST_BUDGET = 16
_RUNG, _UNKNOWNS_PER_QUERY = 1.5, 4
_LEAST_CEILING = 10_000
_MOST_QUICK_UNKNOWNS = 1200
_FRESH_SEEDS = 1000  # the first index that the search itself never uses


@dataclass(frozen=True)
class Effort:
    choices: int  # that are attacked at all
    contenders: int  # that stay in after the first round
    leaders: int  # that are refined in each round
    rounds: int
    step: float  # the price is known well enough within this factor
    seeds: int  # against today's setting, at the full budget
    confirmations: int
    smaller: int  # budgets below a quota that are tried too


_QUICK = Effort(8, 8, leaders=2, rounds=12, step=1.35, seeds=2, confirmations=4, smaller=4)
_SLOW = Effort(3, 1, leaders=1, rounds=2, step=2.0, seeds=1, confirmations=2, smaller=0)


class PriceSearch:
    def __init__(
        self, shape: Shape, today: Setting, choices: Sequence[Setting], allowed: int, queries: int
    ) -> None:
        """`allowed` is what an attacker can ask today, and `queries` what they could ask."""
        labels = any(_gives_labels(s.defence) for s in (today, *choices))
        quick = (
            not (shape.network or shape.ffn or labels) and shape.unknowns <= _MOST_QUICK_UNKNOWNS
        )
        self._effort = _QUICK if quick else _SLOW
        self._first_budget = 2 * shape.unknowns + 200 if quick else queries
        self._ceiling = max(_CLIMB * queries, _LEAST_CEILING)
        self._shape, self._allowed, self._today = shape, allowed, today.defence
        self._choices = [choice.defence for choice in choices]
        self._settings = {setting.defence: setting for setting in (*choices, today)}
        self.confirmed = 0

    def __getitem__(self, defence: DefenceSettings) -> Setting:
        return self._settings[defence]

    def run(self, attacker: Attacker, *, today_is_a_choice: bool) -> tuple[Setting, int]:
        """Run the attacks, and return the setting to recommend with its quota."""
        effort, today = self._effort, self._today

        def attack(purpose: str, orders: list[Order]) -> None:
            for attempt in attacker(purpose, orders):
                setting = self[attempt.order.defence]
                attempts = (*setting.attempts, attempt)
                self._settings[setting.defence] = replace(setting, attempts=attempts)

        others = [defence for defence in self._choices if defence != today][: effort.choices]
        first = [Order(today, self._allowed, seed) for seed in range(effort.seeds)]
        if Precision.parse(today.precision).digits >= _EXACT_DIGITS:
            first.append(self._order(today, self._allowed, effort.seeds))
        first += [self._order(defence, self._first_budget) for defence in others]
        attack("as served today, and the choices", first)
        contenders = self._ranked(others + [today] * (today_is_a_choice or not others))[
            : effort.contenders
        ]
        for _ in range(effort.rounds):
            leaders = dict.fromkeys([today, *self._ranked(contenders)[: effort.leaders]])
            budgets = {defence: self._next_budget(self[defence]) for defence in leaders}
            if not (orders := [self._order(d, n) for d, n in budgets.items() if n]):
                break
            attack("finding the cheapest attacks", orders)
        attack(
            "trying small budgets", self._smaller(today, min(self._allowed, quota_for(self[today])))
        )
        before: dict[DefenceSettings, int | None] = {}  # each price, before the last fresh seeds
        while True:
            winner = self._winner(contenders)
            quota = quota_for(self[winner])
            if quota < _LEAST_BUDGET or before.get(winner, 0) == self[winner].price:
                self.confirmed = effort.confirmations * (quota >= _LEAST_BUDGET)
                return self[winner], quota
            before[winner] = self[winner].price
            first_seed = _FRESH_SEEDS + len(self[winner].attempts)
            seeds = range(first_seed, first_seed + effort.confirmations)
            orders = [self._order(winner, quota, seed) for seed in seeds]
            attack("attacking the recommendation", orders + self._smaller(winner, quota / _RUNG))

    def _smaller(self, defence: DefenceSettings, budget: float) -> list[Order]:
        """An attack plans otherwise for a smaller budget, and may then succeed where it failed."""
        least = max(_LEAST_BUDGET, self._shape.unknowns / _UNKNOWNS_PER_QUERY)
        budgets = (int(budget / _RUNG**n) for n in range(self._effort.smaller))
        return [self._order(defence, n) for n in budgets if n >= least]

    def _order(self, defence: DefenceSettings, budget: int, index: int | None = None) -> Order:
        """On a small budget an exact method gives nothing at all, where `fit` gives a copy."""
        method = "auto" if self._shape.network or _gives_labels(defence) else "fit"
        index = len(self[defence].attempts) if index is None else index
        return Order(defence, budget, index, method)

    def _ranked(self, defences: Sequence[DefenceSettings]) -> list[DefenceSettings]:
        def strength(defence: DefenceSettings) -> tuple[float, float]:
            setting = self[defence]
            shortfalls = ((1.0 if a.error is None else a.error) / a.bar for a in setting.attempts)
            return setting.price or math.inf, min(shortfalls)

        return sorted(defences, key=strength, reverse=True)

    def _next_budget(self, setting: Setting) -> int | None:
        price, withstood, step = setting.price, setting.withstood, self._effort.step
        if price is None:
            budget = max(_CLIMB * withstood, self._first_budget)
            return min(budget, self._ceiling) if withstood < self._ceiling else None
        if withstood * step >= price - 1 or price <= step * _LEAST_BUDGET:
            return None
        return math.ceil(max(price / step**2, min(price / step, (price * withstood) ** 0.5)))

    def _winner(self, contenders: Sequence[DefenceSettings]) -> DefenceSettings:
        """A price from one attack is a mere upper bound, so it counts only as a last resort."""
        known = [d for d in contenders if len(self[d].attempts) > 1] or contenders
        quotas = {defence: quota_for(self[defence]) for defence in known}
        as_dear = [d for d in known if quotas[d] >= _AS_DEAR * max(quotas.values())]
        return min(as_dear, key=lambda defence: (self[defence].cost, -quotas[defence]))


def quota_for(setting: Setting) -> int:
    near = setting.first_within(NEAR) or math.inf
    most = min(MARGIN * (setting.price or setting.withstood), _BEFORE_NEAR * near)
    return int(rounded(most, math.floor)) if most >= 1 else 0


def _gives_labels(defence: DefenceSettings) -> bool:
    return Precision.parse(defence.precision).kind == "label"
