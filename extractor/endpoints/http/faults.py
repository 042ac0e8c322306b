"""How one request can go wrong. The text of a fault that leaves the session is free of secrets."""

import re

# With these statuses, servers refuse the queries themselves. A model that raises gives a 500.
ABOUT_THE_QUERIES = (400, 413, 416, 422, 424, 500)
_STARTING = re.compile(
    r"(^|\b(is|still|currently|model) )(loading|starting|initiali[sz]ing)\b(?! (fail|error))"
    r"|\b(warming|starting) up|\bnot[ _](yet )?(ready|loaded)\b",
    re.IGNORECASE,
)


class Fault(Exception):
    """`text` continues a sentence that starts with the URL."""

    def __init__(self, text: str, status: int | None = None, said: str = "") -> None:
        super().__init__(text)
        self.status = status
        self.said = said  # the server's own words

    @property
    def may_be_the_queries(self) -> bool:
        """Whether fewer or other queries might have been answered."""
        return self.status in ABOUT_THE_QUERIES or isinstance(self, NotNumbers | Dropped)

    @property
    def may_be_the_size(self) -> bool:
        """Whether a smaller batch might have been answered. Servers refuse one with any status."""
        if self.status is None:
            return isinstance(self, Dropped | Stalled | Garbled) and not isinstance(
                self, WrongShape
            )
        is_long_pause = self.status == 429 and isinstance(self, Rejected)
        return self.status >= 400 and self.status != 401 and not is_long_pause


class Transient(Fault):
    """Asking again may help."""


class Throttled(Transient):
    """The server is well, but asks for a pause."""


class NotReady(Transient):
    """A 503, or a model that says that it is still loading."""


class PortClosed(Transient):
    """The connection was refused."""


class Stalled(Transient):
    """The whole reply did not arrive in time."""


class Dropped(Transient):
    """The connection was open, and then broke."""


class Garbled(Transient):
    """A success status with a body that cannot be used."""


class Reported(Garbled):
    """A success status with a body that reports an error. The text is the server's own."""


class NotNumbers(Garbled):
    """NaN, infinity or null in place of an answer."""


class WrongShape(Garbled):
    """Sound JSON of another form. In a first reply it points to wrong flags, not to bad luck."""


class OtherLabels(WrongShape):
    """An answer names other labels than earlier ones did, as it would again."""


class Rejected(Fault):
    """Asking again would not help."""


class TooLarge(Rejected):
    """A smaller batch may pass."""


class Untrusted(Rejected):
    """We do not trust the server's certificate."""


class NoCertificate(Rejected):
    """The server wants a certificate of ours that it trusts."""


def is_starting(said: str) -> bool:
    return bool(_STARTING.search(said))
