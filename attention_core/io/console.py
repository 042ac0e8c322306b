"""How both commands end: one line and an exit status for an error, never a traceback."""

import _thread
import io
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

from attention_core.errors import InputError, excerpt

if TYPE_CHECKING:
    import typer

EXIT_NOT_RECOVERED = 1
EXIT_BAD_INPUT = 2
EXIT_INCOMPLETE = 3
EXIT_LEAK = 4
EXIT_BUG = 70
EXIT_INTERRUPTED = 130

# Besides the newline, these belong to spelling: the soft hyphen, the joiners and direction marks of
# scripts such as Persian, and emoji that are newer than Python's tables or are made with tags.
_ALSO_TEXT = re.compile(
    "[\n\xad\u061c\u180e\u200c-\u200f\U0001f300-\U0001faff\U000e0020-\U000e007f]"
)


def flag(name: str) -> str:
    """Spell an argument's name as its command-line flag."""
    return "--" + name.replace("_", "-")


def printable(text: str) -> str:
    """Escape control characters, so that foreign text cannot drive the terminal."""
    return "".join(c if c.isprintable() or _ALSO_TEXT.match(c) else ascii(c)[1:-1] for c in text)


def note(text: str) -> None:
    """Write a line to stderr, with its control characters escaped."""
    print(printable(text), file=sys.stderr, flush=True)


def count(text: str | int) -> int:
    """Read a flag's count as people write it: 20000, 20,000, 20k or 2e4."""
    plain = re.sub(r"(?<=\d)[,_ ](?=\d{3}(?!\d))", "", str(text).strip().lower())
    match = re.fullmatch(r"(-?[0-9]{1,18}(?:\.[0-9]{1,2})?)(k|m|e[0-9]{1,2}|)", plain)
    if match:
        number = Decimal(match[1] + {"k": "e3", "m": "e6"}.get(match[2], match[2]))
        if number == int(number):
            return int(number)
    raise InputError(f"{excerpt(text)} is not a whole number: write it like 20000, 20,000 or 20k")


def fraction(text: str | float) -> float:
    """Read a flag's share as people write it: 0.02 or 2%."""
    plain = str(text).strip()
    try:
        return float(Decimal(plain[:-1]) / 100) if plain.endswith("%") else float(plain)
    except (ValueError, ArithmeticError):
        raise InputError(f"{excerpt(text)} is not a share: write it like 0.02 or 2%") from None


def new_app(summary: str, epilog: str | None = None) -> "typer.Typer":
    """Make a Typer app that has `-h` and `--version`."""
    import typer

    def before_any_command(
        version: Annotated[
            bool,
            typer.Option("--version", help="Show the version.", callback=_version, is_eager=True),
        ] = False,
    ) -> None:
        pass

    return typer.Typer(
        help=summary,
        epilog=epilog,
        callback=before_any_command,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"attention-extractor {version('attention-extractor')}")
        raise SystemExit(0)


def run_command(command: Callable[[], object]) -> None:
    """Run a Typer app and turn whatever it raises into a message and an exit status."""
    # The matrices are small: BLAS threads only fight each other and the worker processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    interrupted = _watch_for_interrupts()
    try:
        try:
            command()
        except Exception:
            if interrupted:  # an import that is cut short can turn Ctrl-C into another error
                raise KeyboardInterrupt from None
            raise
    except InputError as error:
        _stop(f"error: {error}", EXIT_BAD_INPUT)
    except KeyboardInterrupt:
        _stop("interrupted", EXIT_INTERRUPTED)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _stop(f"error: {place}{error.strerror or error}", EXIT_BAD_INPUT)
    except MemoryError:
        _stop("error: there is not enough memory for a problem of this size", EXIT_BAD_INPUT)
    except Exception as error:
        if os.environ.get("ATTENTION_EXTRACTOR_DEBUG"):
            traceback.print_exc()
        _stop(
            f"internal error: {type(error).__name__}: {error}\n"
            "This is a bug. Set ATTENTION_EXTRACTOR_DEBUG=1 to see where it happened.",
            EXIT_BUG,
        )


def _watch_for_interrupts() -> list[int]:
    """The list grows with each Ctrl-C. One that Python drops, in a finaliser, is sent again."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def dropped(report: "sys.UnraisableHookArgs") -> None:
        if not issubclass(report.exc_type, KeyboardInterrupt):
            sys.__unraisablehook__(report)
            return
        again = threading.Timer(0.05, _interrupt_main_thread)
        again.daemon = True
        again.start()

    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = dropped
    return received


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # only a real signal ends a sleep or a blocked read
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


def _stop(message: str, status: int) -> None:
    note(message)
    raise SystemExit(status)
