"""Power, durations and instants as people write them. Bad text raises ValueError with the next step."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from slurm_power.text import quoted

_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,12})?)"
_POWER = re.compile(_NUMBER + r"\s*(|[wW]|[kK][wW]|M[wW]|%)")
_WATTS_PER_UNIT = {"": 1, "w": 1, "kw": 1_000, "mw": 1_000_000}
_SECONDS_PER_UNIT = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400, "weeks": 604_800}
_MAX_YEARS = 200
_HOURS_AFTER_MIDNIGHT = {"yesterday": -24, "today": 0, "midnight": 0, "tomorrow": 24}
_HOURS_AFTER_MIDNIGHT |= {"elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_SHORT_INSTANT = re.compile(
    r"(?:(?P<month>[01][0-9])(?P<mark>[/.]?)(?P<day>[0-3][0-9])(?:(?P=mark)(?P<year>[0-9]{2}))?(?:-(?=.)|$))?"
    r"(?:(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}))? ?(?P<half>[ap]m)?)?"
)


@dataclass(frozen=True)
class Amount:
    """Watts, or a percentage of something that is known only later."""

    value: float
    is_percent: bool = False

    def watts(self, full_w: float) -> float:
        return full_w * self.value / 100 if self.is_percent else self.value

    def __str__(self) -> str:
        return f"{self.value:g}%" if self.is_percent else f"{self.value:.12g}W"


def parse_amount(text: str) -> Amount:
    """Read `450`, `450W`, `190kW`, `2.5MW` or `80%`. `mW` is refused: it could mean milli or mega."""
    match = _POWER.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{quoted(text)} is not a power; write it like 450W, 190kW or 2.5MW")
    number, unit = float(match[1]), match[2].lower()
    if unit != "%":
        return Amount(round(number * _WATTS_PER_UNIT[unit], 6))
    if not 0 < number <= 100:
        raise ValueError(f"{quoted(text)} is out of range; give a percentage above 0 and up to 100")
    return Amount(number, is_percent=True)


def parse_power_w(text: str) -> float:
    amount = parse_amount(text)
    if amount.is_percent:
        raise ValueError(f"{quoted(text)} is a percentage; write watts here, like 450W or 190kW")
    return amount.value


def format_power(watts: float) -> str:
    if abs(watts) >= 1e6:
        return f"{watts / 1e6:.2f} MW"
    return f"{watts / 1e3:.1f} kW" if abs(watts) >= 1e4 else f"{watts:.0f} W"


def format_energy(joules: float) -> str:
    return f"{joules / 3.6e6:.2f} kWh" if joules >= 3.6e6 else f"{joules / 3600:.2f} Wh"


def _unit_s(word: str) -> int | None:
    word = word.lower()
    return next((s for name, s in _SECONDS_PER_UNIT.items() if name.startswith(word)), None)


def _checked_span_s(seconds: float, text: str) -> float:
    """Refuses an absurd span, with which a date could not be printed and a sleep would fail."""
    if abs(seconds) > _MAX_YEARS * 365 * 86_400:
        raise ValueError(f"{quoted(text)} is over {_MAX_YEARS} years; check its number and its unit")
    return seconds


def parse_duration_s(text: str) -> float:
    """Read `90s`, `5m`, `2h`, `1h30m`, or one of Slurm's forms, in which a bare number is minutes."""
    text = text.strip()
    if re.fullmatch(rf"(?:{_NUMBER}[a-zA-Z]+)+", text):
        parts = [(float(n), _unit_s(word)) for n, word in re.findall(_NUMBER + "([a-zA-Z]+)", text)]
        if all(unit_s for _, unit_s in parts):
            return _checked_span_s(sum(n * (unit_s or 0) for n, unit_s in parts), text)
    if match := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,2}){0,2})", text):
        fields = [int(field) for field in match[2].split(":")]
        units_s = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86_400 + sum(n * s for n, s in zip(fields, units_s, strict=False))
        return _checked_span_s(seconds, text)
    raise ValueError(f"{quoted(text)} is not a duration; write it like 90s, 5m, 2h or 1:30:00")


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _short_instant(word: str, midnight: datetime) -> datetime | None:
    """Slurm's MM/DD[/YY][-HH:MM[:SS]], with dots or nothing for the slashes, and HH:MM[:SS][AM|PM]."""
    if not word or not (match := _SHORT_INSTANT.fullmatch(word)):
        return None
    day, hour = midnight, int(match["hour"] or 0)
    if match["month"]:
        month = int(match["month"])
        latest_year = midnight.year - 1 if month > midnight.month else midnight.year
        year = 2000 + int(match["year"]) if match["year"] else latest_year
        day = datetime(year, month, int(match["day"]))
    if match["half"]:
        hour = datetime.strptime(str(hour), "%I").hour
        if match["half"] == "pm":
            hour += 12
    return day.replace(hour=hour, minute=int(match["minute"] or 0), second=int(match["second"] or 0))


def parse_instant(text: str, now: float) -> float:
    """Read an instant as sacct's -S does, into seconds since the epoch."""
    word = text.strip().lower()
    midnight = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    if word in _HOURS_AFTER_MIDNIGHT:
        return (midnight + timedelta(hours=_HOURS_AFTER_MIDNIGHT[word])).timestamp()
    match = re.fullmatch(r"now(?:([-+][0-9]{1,9})([a-z]*))?", word)
    if match and (unit_s := _unit_s(match[2] or "s")):
        return now + _checked_span_s(int(match[1] or 0) * unit_s, text)
    try:
        # Through local time, so that what passes can be printed.
        return (_short_instant(word, midnight) or datetime.fromisoformat(word.upper())).astimezone().timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{quoted(text)} is not a time; write it like 2026-03-01T08:00, 08:00, today or now-2hours"
        ) from None


def parse_start(text: str, now: float) -> float:
    """Read an instant as sbatch's --begin does: a time of day that has passed means tomorrow's."""
    word = text.strip().lower()
    try:
        at = parse_instant(word, now)
    except ValueError:
        raise ValueError(f"{quoted(text)} is not a time; write it like 18:00, 2027-03-01T18:00 or now+2hours") from None
    if at < now - 60 and re.fullmatch(r"midnight|elevenses|noon|fika|teatime|[0-9]+:[0-9: apm]+", word):
        at = (datetime.fromtimestamp(at) + timedelta(days=1)).timestamp()
    if not now - 60 <= at <= now + 365 * 86_400:
        raise ValueError(f"{quoted(text)} is {'past' if at < now else 'too far off'}; give a time within the next year")
    return at


def format_instant(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s).strftime("%Y-%m-%dT%H:%M:%S")
