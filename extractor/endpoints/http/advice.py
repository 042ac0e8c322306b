"""What a failed request means for the run, and what could help.

What goes wrong before any good answer is likely the user's mistake, and is an `InputError`.
Later it is the server's, and the run stops so that it can be resumed.
"""

from dataclasses import dataclass

from attention_core.errors import InputError
from extractor.endpoints.http import faults
from extractor.errors import SMALLER_TOKENS, Stopped

_RESUME = "the same command again, which resumes"
_CERTIFICATE = "--client-cert, with a certificate from an authority that the server trusts"
_TOKENS = "--dim; --length if it takes one length only; --input-range if it bounds the entries"


@dataclass(frozen=True)
class Advisor:
    where_to_look: str  # the flags that choose the route and the form of a request
    over_tls: bool

    def explained(self, fault: faults.Fault, cause: str, *, first: bool) -> Exception:
        if first and isinstance(fault, faults.WrongShape):
            named_a_flag = "--" in str(fault)  # it names the one that would help, if one would
            return InputError(cause if named_a_flag else f"{cause}\nCheck {self.where_to_look}.")
        if first and type(fault) is faults.Rejected and fault.status not in (401, 403, 429):
            return InputError(f"{cause}\nCheck {self._suspects(fault)}.")
        return Stopped(cause, self._remedy(fault, first))

    def _suspects(self, fault: faults.Fault) -> str:
        if fault.status in faults.ABOUT_THE_QUERIES:
            return f"{_TOKENS}. If those are right, check {self.where_to_look}"
        return self.where_to_look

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
        if fault.status or isinstance(fault, faults.Garbled):
            return f"the server's log, then {_RESUME}"
        return f"checking that the server is up, then {_RESUME}"
