"""Opening a class folder, and serving each key its own victim."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer

from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError, Refusal
from attention_core.locks import locked
from attention_core.models.files import load_model, save_model
from attention_core.models.kinds import one_number_model
from attention_core.models.protocol import Model
from attention_core.tables import write_csv
from victim_server.app import build_app
from victim_server.classroom.ledger import Ledger, Member, model_path
from victim_server.classroom.roster import Enrolment
from victim_server.defences import Quota
from victim_server.victim import Victim

KEYS_FILE = "keys.csv"
_BEARER = HTTPBearer(auto_error=False, description="Your key.")
_API_KEY = APIKeyHeader(name="X-API-Key", auto_error=False, description="Or your key here.")


@dataclass(frozen=True)
class Classroom:
    app: FastAPI
    settings: EndpointInfo
    joined: list[str]  # the ids that are new since the last start
    left: list[str]  # those whose keys have just stopped working


class _LedgerQuota(Quota):
    """A quota that remembers across restarts."""

    def __init__(self, limit: int, student: Member, ledger: Ledger) -> None:
        super().__init__(limit, student.used)
        self._student, self._ledger = student.id, ledger

    def charge(self, count: int) -> None:
        try:
            self._ledger.charge(self._student, count)
        except InputError as error:
            logging.getLogger(__name__).error("%s", error)
            message = "the server cannot write its ledger; nothing was charged"
            raise Refusal("ledger_unavailable", message, status=503) from None
        super().charge(count)


@contextmanager
def open_classroom(
    folder: Path,
    roster: Sequence[Enrolment],
    new_model: Callable[[], Model],
    quota: int,
    defences: Mapping[str, Any],
) -> Iterator[Classroom]:
    """Enrol the roster in `folder`, new or not. `defences` are arguments of `Victim`."""
    sample = new_model()
    settings = Victim(sample, quota=quota, **defences).describe()  # bad flags change no file
    # Two servers on one ledger would each grant the whole quota.
    lock = locked(folder, "a class", holder="server", mode=0o700)
    with lock, closing(Ledger(folder, create=True)) as ledger:
        before = {student.id: student for student in ledger.students()}
        models = _stored_models(folder, roster, before, sample)
        for entry in roster:
            if entry.id not in models:
                models[entry.id] = new_model()
                save_model(models[entry.id], model_path(folder, entry.id))
        ledger.enrol(roster)
        students = {student.id: student for student in ledger.students()}
        victims, rows = {}, []
        for entry in roster:
            student, limit = students[entry.id], quota if entry.quota is None else entry.quota
            account = _LedgerQuota(limit, student, ledger)
            victims[student.key] = Victim(models[entry.id], **defences, _extra_defences=[account])
            rows.append((student.id, student.name, student.key, limit))
        write_csv(folder / KEYS_FILE, ("id", "name", "key", "quota"), rows)
        _keep_private(folder)
        yield Classroom(
            _class_app(victims, replace(settings, quota=None)),
            settings,
            joined=[entry.id for entry in roster if entry.id not in before],
            left=[s.id for s in before.values() if s.enrolled and not students[s.id].enrolled],
        )


def _keep_private(folder: Path) -> None:
    """A folder that existed before may be open to other users of the machine."""
    (folder / "models").chmod(0o700)
    for secret in (folder / KEYS_FILE, *folder.glob("ledger.sqlite*")):
        secret.chmod(0o600)


def _stored_models(
    folder: Path, roster: Sequence[Enrolment], known: Mapping[str, Member], sample: Model
) -> dict[str, Model]:
    """A model file is never replaced, even if the ledger has lost its student."""
    models = {}
    for entry in roster:
        path = model_path(folder, entry.id)
        if entry.id in known or path.exists():
            models[entry.id] = model = one_number_model(load_model(path), "a class")
            if _shape(model) != _shape(sample):
                raise InputError(
                    f"{path} was made with {_shape(model)}, not {_shape(sample)}. "
                    "Repeat those flags, or start a new class with another --dir"
                )
    return models


def _shape(model: Model) -> str:
    extra = f" --ffn {model.width}" if model.width else " --bias" if model.has_bias else ""
    return f"--dim {model.dim} --heads {model.heads}{extra}"


def _class_app(victims: Mapping[str, Victim], settings: EndpointInfo) -> FastAPI:
    # Looking up digests means that the time taken says nothing about a key.
    by_digest = {_digest(key): victim for key, victim in victims.items()}

    async def victim_of_key(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
        api_key: Annotated[str | None, Depends(_API_KEY)],
    ) -> Victim:
        key = bearer.credentials if bearer else api_key
        if not key:
            message = "send your key in the header 'Authorization: Bearer KEY' or 'X-API-Key: KEY'"
            raise Refusal("missing_key", message, status=401)
        if _digest(key) not in by_digest:
            raise Refusal("unknown_key", "this key is not one of this class's", status=401)
        return by_digest[_digest(key)]

    return build_app(victim_of_key, settings)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()
