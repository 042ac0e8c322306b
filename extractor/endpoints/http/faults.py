"""How one request can go wrong. The text of a fault is already free of secrets."""

# With these statuses, servers refuse the queries themselves. A model that raises gives a 500.
ABOUT_THE_QUERIES = (400, 413, 416, 422, 424, 500)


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


class Transient(Fault):
    """Asking again may help."""


class Throttled(Transient):
    """The server is well, but asks for a pause."""


class Stalled(Transient):
    """The whole reply did not arrive in time."""


class Dropped(Transient):
    """The connection was open, and then broke."""


class Garbled(Transient):
    """A success status with a body that cannot be used."""


class NotNumbers(Garbled):
    """NaN, infinity or null in place of an answer."""


class WrongShape(Garbled):
    """Sound JSON of another form. In a first reply it points to wrong flags, not to bad luck."""


class Rejected(Fault):
    """Asking again would not help."""


class TooLarge(Rejected):
    """A smaller batch may pass."""


class Untrusted(Rejected):
    """We do not trust the server's certificate."""


class NoCertificate(Rejected):
    """The server wants a certificate of ours that it trusts."""
