"""`--link`: one number from each answer, for the methods that read one.

A probability is a bent view of a score. The log-odds of a sigmoid is the score itself, and the
log-ratio of two softmax entries is the difference of two scores. Either is linear in the model's
last layer, so those methods apply unchanged.
"""

import re
from dataclasses import dataclass

import numpy as np

from attacks.conversation import Reply, Target
from attention_core.data.answers import Answers
from attention_core.errors import InputError, excerpt
from attention_core.models.architecture import Architecture
from attention_core.models.own.module import ModuleModel
from attention_core.numbers.decimals import Floats, Numbers
from attention_core.numbers.links import LINKS, apparent_link
from attention_core.numbers.precision import Precision

_FORM = re.compile(r"([a-z_]+)(?::(-?\d{1,9})(?:,(-?\d{1,9}))?)?")
_ENOUGH_TO_TELL = 16
_MOST_DIGITS = 14  # the logarithms are taken in doubles
_DIGITS_LOST = 0.4  # the logarithm of a typical probability has over twice its error


@dataclass(frozen=True)
class Link:
    name: str
    entries: tuple[int, ...] = ()  # of the flattened answer; negative ones count from its end

    @classmethod
    def parse(cls, text: str) -> "Link":
        spelled = re.sub(r"\s", "", str(text).lower()).replace("log-", "log_")
        match = _FORM.fullmatch(spelled)
        entries = tuple(int(x) for x in match.groups()[1:] if x) if match else ()
        name = match[1] if match else ""
        if name not in LINKS or len(set(entries)) not in (0, 1 + name.endswith("softmax")):
            raise InputError(
                f"unknown link {excerpt(text)}: use sigmoid, softmax or log_softmax; to choose "
                "entries, softmax:I,J, sigmoid:I or none:I"
            )
        return cls(name, entries)

    def __str__(self) -> str:
        return self.name + ":" * bool(self.entries) + ",".join(map(str, self.entries))

    @property
    def bends(self) -> bool:
        return self.name != "none"

    def precision_of(self, served: Precision) -> Precision:
        """About that of the numbers that `read` gives."""
        if not self.bends or served.kind == "label":
            return served
        digits = int(np.clip(served.digits - _DIGITS_LOST, 1, _MOST_DIGITS))
        return Precision.parse(f"decimals:{digits}")

    def read(self, answers: Answers, served: Precision, noise: float) -> tuple[Numbers, Floats]:
        """The numbers, and the standard deviation of their errors."""
        picked = [self._picked(answers, index) for index in self._indices(answers)]
        steps = [served.step(numbers.values) for numbers in picked]
        if not self.bends or served.kind == "label":
            return picked[0], steps[0] / 12**0.5
        values = [numbers.values for numbers in picked]
        errors = [np.hypot(step / 12**0.5, noise) for step in steps]
        if self.name == "log_softmax":
            return Numbers(values[0] - values[1]), np.hypot(*errors)
        if np.min(values) < -6 * noise or np.max(values) > 1 + 6 * noise:
            raise InputError(f"some answers are not between 0 and 1, so --link {self} is wrong")
        if len(values) == 1:
            values, errors = [values[0], 1 - values[0]], errors * 2
        # A probability that was rounded to 0 counts as one of the size of its error.
        p, q = (np.maximum(x, np.maximum(e, 1e-300)) for x, e in zip(values, errors, strict=True))
        return Numbers(np.log(p) - np.log(q)), np.hypot(errors[0] / p, errors[1] / q)

    def _indices(self, answers: Answers) -> tuple[int, ...]:
        if self.entries:
            return self.entries
        if self.name == "log_softmax" or (self.name == "softmax" and not answers.are_single):
            return (1, 0)
        if not answers.are_single:
            raise InputError(f"the answers are arrays: choose an entry, as in --link {self}:0")
        return (0,)

    def _picked(self, answers: Answers, index: int) -> Numbers:
        fewest = int(answers.sizes.min())
        if not -fewest <= index < fewest:
            raise InputError(f"an answer has {fewest} numbers, so --link {self} cannot read it")
        return answers.numbers[index + (answers.offsets[1:] if index < 0 else answers.offsets[:-1])]


def probability_hint(reply: Reply, target: Target) -> str | None:
    """A sentence if the attack expects scores, and the answers look like probabilities.

    It is empty if they do not, and None if they are too few to tell.
    """
    architecture, values = target.architecture, reply.answers.values
    if len(reply.queries) < _ENOUGH_TO_TELL:
        return None
    width = 1
    if isinstance(architecture, Architecture):
        width = architecture.answer_shape(1)[-1]
    if len(values) % width or np.isin(values, (0, 1)).all():
        return ""
    link = apparent_link(values.reshape(-1, width))
    expected = architecture.link if architecture else "none"
    if link == "none" or expected != "none" or isinstance(architecture, ModuleModel):
        return ""
    return f"The answers look like probabilities. If they are, give --link {link}."
