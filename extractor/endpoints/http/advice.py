"""What a failed request means for the run, and what could help.

What goes wrong before any good answer is likely the user's mistake, and is an `InputError`.
Later it is the server's, and the run stops so that it can be resumed.
"""

import re
from dataclasses import dataclass

from attention_core.errors import InputError
from extractor.endpoints.http import faults
from extractor.errors import SMALLER_TOKENS, Stopped

_RESUME = "the same command again, which resumes"
_CERTIFICATE = "--client-cert, with a certificate from an authority that the server trusts"
_TOKENS = (
    "--dim and --input-shape; --length if it takes one length only; --input-range if it bounds the "
    "entries"
)
# What validators such as pydantic say, and the flags that each complaint points to.
_MISSING = re.compile("required|missing|valid dict|expected [0-9]+ inputs", re.I)
_HINTS = {
    "extra (input|field)|unseen|unexpected (column|field|key)": (
        "--ignore-columns, for columns that the model does not take"
    ),
    "valid (number|list|array|float)|items|shape": "--input-shape, the shape of one input",
    "valid int": "--inputs, whose whole numbers and text are sent as such",
}


@dataclass(frozen=True)
class Advisor:
    where_to_look: str  # the flags that choose the route and the form of a request
    for_a_missing_field: str
    over_tls: bool

    def explained(self, fault: faults.Fault, cause: str, *, first: bool) -> Exception:
        if first and isinstance(fault, faults.WrongShape):
            names_a_remedy = "--" in str(fault) or "the server must" in str(fault)
            return InputError(cause if names_a_remedy else f"{cause}\nCheck {self.where_to_look}.")
        if first and type(fault) is faults.Rejected and fault.status not in (401, 403, 429):
            return InputError(f"{cause}\nCheck {self._suspects(fault)}.")
        return Stopped(cause, self._remedy(fault, first))

    def _suspects(self, fault: faults.Fault) -> str:
        if fault.status not in faults.ABOUT_THE_QUERIES:
            return self.where_to_look
        hints = [self.for_a_missing_field] if _MISSING.search(fault.said) else []
        hints += [hint for words, hint in _HINTS.items() if re.search(words, fault.said, re.I)]
        return ". If that is right, check ".join([*hints, _TOKENS, self.where_to_look])

    def _remedy(self, fault: faults.Fault, first: bool) -> str:
        if isinstance(fault, faults.NoCertificate):
            return _CERTIFICATE
        if isinstance(fault, faults.Untrusted):
            return "--ca-bundle with the certificate of the server's authority"
        if fault.status in (401, 403):
            return f"checking the key in --header and its quota, then {_RESUME}"
        if fault.status == 429:
            return f"waiting, then {_RESUME}"
        if isinstance(fault, faults.TooLarge):
            return "a new run with a smaller --max-length, since one query is already too large"
        if isinstance(fault, faults.Stalled):
            return "resuming with a larger --timeout or a smaller --batch-size"
        if isinstance(fault, faults.OtherLabels):
            return "a new run, once the server scores every label"
        if isinstance(fault, faults.NotNumbers):
            return f"the server's log; or, if its arithmetic overflows, {SMALLER_TOKENS}"
        if isinstance(fault, faults.Rejected):
            limits = "a new run with --max-length, --max-norm or --input-range"
            return f"resuming once that is mended; or, if the server limits its inputs, {limits}"
        # Many servers meet tokens of the wrong shape with a 500, and a wrong path with a page.
        if first and (fault.status == 500 or isinstance(fault, faults.Garbled)):
            return f"the server's log, or checking {self._suspects(fault)}"
        if "WRONG_VERSION_NUMBER" in str(fault):
            return "http:// in the URL, since this server does not speak TLS"
        if first and self.over_tls and isinstance(fault, faults.Dropped):
            return f"{_CERTIFICATE}: a server that wants one may just hang up"
        if first and isinstance(fault, faults.PortClosed):
            return f"checking the port and that the server is up, then {_RESUME}"
        if first and fault.status == 503:
            return "the server's log; or, if it is slow to start, resuming with a larger --timeout"
        if fault.status or isinstance(fault, faults.Garbled):
            return f"the server's log, then {_RESUME}"
        return f"checking that the server is up, then {_RESUME}"
