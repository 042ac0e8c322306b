"""A policy: the settings of a `Guard` or a `Victim`, from keywords or from `policy.json`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from attention_core.data.defence_config import DefenceConfig
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.errors import InputError, errors_in, excerpt
from attention_core.io.console import fraction
from attention_core.io.records import read_record, write_record

FORMAT = 1
_LARGEST_MARK = 0.5
_COUNTS = ("quota", "client_quota", "top_k", "max_length")  # JSON writers may add ".0" to these
_ALARMS = {"report": "report", "refuse": "refuse", "true": "report", "false": "off", "off": "off"}


@dataclass(frozen=True)
class Policy(DefenceConfig):
    client_quota: int | None = None

    @property
    def has_alarm(self) -> bool:
        return self.alarm in ("report", "refuse")

    def __str__(self) -> str:
        each = "" if self.client_quota is None else f" + quota {self.client_quota:,} per client"
        return super().__str__() + each

    @classmethod
    def of(cls, keywords: Mapping[str, Any], precision: str) -> "Policy":
        """Lay `DefenceOptions` over their file `policy`, and that over the default `precision`.

        None stands for an option that was not given, and False turns a setting off.
        """
        names, unset = {field.name for field in fields(cls)}, asdict(cls(precision))
        given = {k: v for k, v in keywords.items() if k in names and v is not None}
        given |= {k: unset[k] for k, v in given.items() if v is False and k != "alarm"}
        if (path := keywords.get("policy")) is None:
            return cls(**unset | given).checked()
        path = Path(path).expanduser()
        path = path / "policy.json" if path.is_dir() else path
        stored = read_record(path, dict[str, Any], FORMAT)
        with errors_in(path):
            for name in stored.keys() - names - {"format"}:  # a slip would drop a defence
                raise InputError(f"unknown setting {excerpt(name)}: use {', '.join(sorted(names))}")
            policy = cls(**unset | {k: v for k, v in stored.items() if k in names}).checked()
        if policy.own and not keywords.get("defences"):
            raise InputError(f"{path} counts on your own {policy.own}: pass that as a defence too")
        return replace(policy, **given).checked()

    def checked(self) -> "Policy":
        """Return it in its standard spelling."""
        counts = {name: _whole(getattr(self, name)) for name in _COUNTS}
        flags = self.flags() | counts | {"noise_mode": str(self.noise_mode).strip().lower()}
        stated = EndpointInfo.from_json(flags).to_json()
        if stated.get("compute") not in (None, "float32", "float64"):
            raise InputError(f"compute must be float32 or float64, not {stated['compute']}")
        with errors_in("client_quota"):
            client_quota = EndpointInfo.from_json({"quota": counts["client_quota"]}).quota
        mark, alarm = checked_mark(self.mark), checked_alarm(self.alarm)
        return replace(self, **stated, mark=mark, alarm=alarm, client_quota=client_quota)


def _whole(count: Any) -> Any:
    return int(count) if isinstance(count, float) and count.is_integer() else count


def checked_mark(given: Any) -> float | None:
    if given is None or not (share := fraction(given)):
        return None
    if not 0 < share <= _LARGEST_MARK:
        raise InputError(f"mark is a share of at most 50%, as in 0.02 or 2%, not {excerpt(given)}")
    return share


def checked_alarm(given: Any) -> str | None:
    if given is not None and str(given).strip().lower() not in _ALARMS:
        raise InputError(f"alarm must be report, refuse or off, not {excerpt(given)}")
    return None if given is None else _ALARMS[str(given).strip().lower()]


def write_policy(path: Path, settings: DefenceConfig, client_quota: int | None) -> None:
    keywords = asdict(settings) | {"client_quota": client_quota}
    on = {name: x for name, x in keywords.items() if x not in (None, "fresh")}
    write_record(path, on, FORMAT)
