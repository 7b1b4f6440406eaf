"""From the figures on a panel schedule to what a device may carry continuously."""

from collections.abc import Callable, Mapping
from typing import Any

from slurm_power.config.power import POWER_FACTOR

_UNITS = ("W", "VA", "A")
_TO_NEUTRAL_V = (100, 110, 115, 120, 127, 220, 230, 240, 277, 347)


def continuous_limits(values: Mapping[str, Any], derating: float | None, note: Callable[[str], None]) -> dict[str, Any]:
    """The device's `budget`, `amps`, `volts` and `power_factor`. Raises ValueError with the next step."""
    limits = _by_unit(values, values.get("derating", derating), note)
    factor = values.get("power_factor", POWER_FACTOR)
    if "power_factor" not in values and limits.keys() - {"W"}:
        note(f"with no power factor given, {POWER_FACTOR} is used")
    table: dict[str, Any] = {}
    budgets_w = [limits[unit] * scale for unit, scale in (("W", 1), ("VA", factor)) if unit in limits]
    if amps := limits.get("A"):
        volts, poles = _supply(values, amps, note)
        if poles == 3:
            table = {"amps": round(amps, 6), "volts": volts, "power_factor": factor}
        else:
            budgets_w.append(amps * volts * factor)
    return ({"budget": max(1, int(min(budgets_w) + 1e-6))} if budgets_w else {}) | table


def _by_unit(values: Mapping[str, Any], derating: float | None, note: Callable[[str], None]) -> dict[str, float]:
    budgets, ratings = ({u: values[f"{k} {u}"] for u in _UNITS if f"{k} {u}" in values} for k in ("budget", "rating"))
    if not budgets and not ratings:
        raise ValueError("has no limit; fill in its Budget or its Breaker, or delete the row")
    for unit in budgets.keys() & ratings.keys():
        if budgets[unit] > ratings[unit]:
            raise ValueError(
                f"has a budget of {budgets[unit]:,.12g} {unit}, above its rating of {ratings[unit]:,.12g} {unit}; "
                "correct one"
            )
    if derating:
        if ratings:
            note(f"{derating:.0%} of the rating counts as continuous")
        return budgets | {u: min(rated * derating, budgets.get(u, rated)) for u, rated in ratings.items()}
    # Leaving out a rating in another unit would drop a limit: a budget in kW says nothing of one phase's amps.
    if alone := next((unit for unit in ratings if unit not in budgets), None):
        raise ValueError(
            f"is rated {ratings[alone]:,.12g} {alone}, and a rating is not always a continuous limit; give --derating "
            "80% (standard breakers) or 100%, or add a Derating column"
        )
    return budgets


def _supply(values: Mapping[str, Any], amps: float, note: Callable[[str], None]) -> tuple[float, int]:
    if not (voltages := values.get("volts")):
        raise ValueError(f"may carry {amps:g} A, but has no voltage; fill in its Volts")
    poles = values.get("poles")
    if poles is None and voltages[-1] in _TO_NEUTRAL_V:
        raise ValueError(
            f"is at {voltages[-1]:g} V, which is usually one phase; fill in its Poles, or give the voltage between "
            "two lines"
        )
    if poles is None:
        note("with no poles given, amps are those of each of three phases")
    if poles in (None, 3):
        return voltages[-1], 3
    # Sheets often repeat the system's voltage on every row. Above 240 V, a second pole switches the neutral.
    if poles == 2 and voltages[-1] <= 240:
        return voltages[-1], poles
    if voltages[0] not in _TO_NEUTRAL_V:
        raise ValueError(
            f"is single-phase at {voltages[0]:g} V, which is usually between two lines; give the voltage to neutral, "
            "2 poles for a 208 V circuit, or a budget in watts"
        )
    return voltages[0], poles
