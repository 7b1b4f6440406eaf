"""A meter's reading, and the checks that keep a placeholder value from passing for one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_power.errors import SlurmPowerError

Amps = tuple[float, float, float]  # L1, L2, L3


class MeterError(SlurmPowerError):
    """One line: the cause, a semicolon, the next step."""


@dataclass(frozen=True)
class MeterReading:
    watts: float | None  # None from a meter that has only currents
    taken_s: float  # monotonic
    amps: Amps | None = None


def usable_amps(amps: Sequence[float | None]) -> Amps | None:
    """Return None unless all three phases are known. One may be idle, but three zeros mean that it cannot measure."""
    known = [value for value in amps if value is not None and 0 <= value < math.inf]
    return (known[0], known[1], known[2]) if len(known) == 3 and any(known) else None


def measured(
    watts: float | None, taken_s: float, amps: Sequence[float] | None = None, fix: str = "check the meter"
) -> MeterReading:
    """Make a Reading, or raise MeterError with `fix` as its next step."""
    # Some supplies say 0 W when they cannot measure, and some PDUs say -1.
    if watts is not None and not 0 < watts < math.inf:
        raise MeterError(f"it reads {watts:g} W, which is no measurement; {fix}")
    if amps and not usable_amps(amps):
        shown = ", ".join(f"{value:g}" for value in amps)
        raise MeterError(f"it reads {shown} A, which is no measurement; {fix}")
    return MeterReading(watts, taken_s, usable_amps(amps or ()))
