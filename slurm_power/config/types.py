"""The types of the config's values. Each accepts the ways in which people write it."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from slurm_power.slurm import hostlist
from slurm_power.slurm.hostlist import check_name as check_name
from slurm_power.text import quoted
from slurm_power.units import Amount, parse_amount, parse_power_w


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def model_post_init(self, _context: Any, /) -> None:
        """Share one set of keys among like tables. A large tree has thousands, and every node holds it in memory."""
        object.__setattr__(self, "__pydantic_fields_set__", _one_set_of(frozenset(self.model_fields_set)))


@lru_cache(maxsize=256)
def _one_set_of(keys: frozenset[str]) -> set[str]:
    """Tables are frozen, and a copy of one gets a set of its own."""
    return set(keys)


def _power_text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f'{value!r} is not a power; write it like "450W" or "190kW"')
    return str(value)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _hosts(value: Any) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f'{value!r} is not a hostlist; write it like "gpu[01-04,07]"')
    hosts = tuple(map(check_name, hostlist.expand(",".join(parts))))
    if not hosts:
        raise ValueError('it names no host; write it like "gpu[01-04,07]", or remove the key')
    return hosts


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError(f"{quoted(str(path))} is a relative path; start it with /")
    return path


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number; write one")
    return value


def _above_zero(watts: float) -> float:
    if watts <= 0:
        raise ValueError("0 W leaves nothing to run on; give a power above zero")
    return watts


PolicyName = Literal["balanced", "hps", "pbs", "sbs", "fifo", "backfill", "sjf", "shortest", "shortest-gpu"]
ModeName = Literal["off", "observe", "enforce"]
PartName = Literal["caps", "dimmer", "watchdog", "prioritizer"]
TierName = Literal["flexible", "normal", "critical"]
TIERS: tuple[TierName, ...] = ("flexible", "normal", "critical")  # in the order in which they are dimmed

CaseBlind = BeforeValidator(_lower)
Listed = BeforeValidator(_listed)
Mode = Annotated[ModeName, CaseBlind]
Part = Annotated[PartName, CaseBlind]
Tier = Annotated[TierName, CaseBlind]
Name = Annotated[str, AfterValidator(check_name)]
Names = Annotated[tuple[Name, ...], Listed, Field(min_length=1)]
Hosts = Annotated[tuple[str, ...], PlainValidator(_hosts)]
HostSet = Annotated[frozenset[str], PlainValidator(lambda value: frozenset(_hosts(value)))]
Watts = Annotated[float, PlainValidator(lambda value: parse_power_w(_power_text(value)))]
PositiveWatts = Annotated[Watts, AfterValidator(_above_zero)]
WattsOrPercent = Annotated[Amount, PlainValidator(lambda value: parse_amount(_power_text(value)))]
AbsolutePath = Annotated[Path, AfterValidator(_absolute)]
Number = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
Seconds = Annotated[float, Field(gt=0, le=7 * 86_400), BeforeValidator(_not_bool)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
PositiveCount = Annotated[int, Field(ge=1, le=2_000_000_000), BeforeValidator(_not_bool)]
Port = Annotated[int, Field(ge=1, le=65_535), BeforeValidator(_not_bool)]
