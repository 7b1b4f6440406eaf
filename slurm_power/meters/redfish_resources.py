"""Finds the power reading in a Redfish resource, or suggests where else to look. No I/O."""

import re
from typing import Any

from slurm_power.meters.reading import Amps, MeterError, usable_amps
from slurm_power.text import quoted

_LINES = ("Line1", "Line2", "Line3")
_LOADS = ("Line1ToNeutral", "Line2ToNeutral", "Line3ToNeutral", "Line1ToLine2", "Line2ToLine3", "Line3ToLine1")
_NOT_MEASURING = ("Absent", "Disabled", "UnavailableOffline")
_EQUIPMENT = ("FloorPDUs", "RackPDUs", "PowerShelves", "Switchgear", "TransferSwitches", "ElectricalBuses")
_ID = "@odata.id"
_WATTS_PER_UNIT = {"w": 1, "watt": 1, "watts": 1, "kw": 1000, "kilowatts": 1000, "milliwatts": 0.001}
_CHASSIS = re.compile(r"(/redfish/v1/Chassis/[^/?#]+)(?:/Power|/EnvironmentMetrics|/PowerSubsystem|/Sensors)?/?$")
_TOTAL = re.compile(r"(?i)(?:sys|total).*(?:pwr|power)[^/]*$|(?:pwr|power)[^/]*(?:sys|total)[^/]*$")


def value_at(value: Any, *path: str) -> Any:
    """The value at this path of keys and list indices, or None."""
    for step in path:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _sum_of_loads(resource: Any) -> float | None:
    """Add up a circuit's loads. Those between two lines are separate from those to neutral, so all six count."""
    loads = value_at(resource, "PolyPhasePowerWatts")
    watts = {
        name: _number(value_at(loads, name, "Reading")) for name in _LOADS if isinstance(loads, dict) and name in loads
    }
    # A part that is left out would make the sum look like headroom.
    if unread := [name for name, value in watts.items() if value is None or value < 0]:
        raise MeterError(f"PolyPhasePowerWatts has no reading for {unread[0]}; check the meter, or set pointer")
    is_complete = any(set(names) <= set(watts) for names in (_LOADS[:3], _LOADS[3:]))
    if watts and not is_complete and str(value_at(resource, "PhaseWiringType")).startswith("ThreePhase"):
        raise MeterError(f"a three-phase circuit gives only {', '.join(watts)}; point url at the PDU's Metrics")
    return sum(filter(None, watts.values())) if watts else None


def _watts_per_unit(sensor: Any) -> float | None:
    """None unless it is a power sensor. Its unit counts first, since some BMCs give watts the type Current."""
    unit = str(value_at(sensor, "ReadingUnits")).strip()
    per_unit = _WATTS_PER_UNIT.get("milliwatts" if unit == "mW" else unit.lower())
    return per_unit or (1 if value_at(sensor, "ReadingType") == "Power" else None)


def watts_in(resource: Any, fix: str = "check the meter") -> float | None:
    """Return None if this kind of resource has no power reading. `fix` is the next step for an error's message."""
    for part in (resource, value_at(resource, "PowerControl", "0")):
        if (state := value_at(part, "Status", "State")) in _NOT_MEASURING:
            raise MeterError(f"its state is {state}; {fix}")
    paths = [("PowerWatts", "Reading"), ("PowerControl", "0", "PowerConsumedWatts")]
    if per_unit := _watts_per_unit(resource):
        if (basis := value_at(resource, "ReadingBasis")) in ("Delta", "Headroom"):
            raise MeterError(f"its ReadingBasis is {basis}, which is not the draw; point url at another sensor")
        paths.append(("Reading",))
    for path in paths:
        if (watts := _number(value_at(resource, *path))) is not None:
            return watts * per_unit if per_unit and path == ("Reading",) else watts
    if (watts := _sum_of_loads(resource)) is not None:
        return watts
    for path in paths:
        if isinstance(parent := value_at(resource, *path[:-1]), dict) and path[-1] in parent:
            raise MeterError(f"/{'/'.join(path)} holds no number; {fix}")
    return None


def amps_in(resource: Any) -> Amps | None:
    return usable_amps([_number(value_at(resource, "PolyPhaseCurrentAmps", line, "Reading")) for line in _LINES])


def number_at_pointer(resource: Any, pointer: str) -> float:
    value = value_at(resource, *(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]))
    try:
        number = float(value) if isinstance(value, str) else _number(value)  # Some vendors quote their numbers.
    except ValueError:
        number = None
    if number is None:
        raise MeterError(f"its reply has no number at {quoted(pointer)}; correct pointer")
    return number


def _links(resource: Any, *names: str) -> list[str]:
    return [link for name in names if isinstance(link := value_at(resource, name, _ID), str)]


def power_links(resource: Any) -> list[str]:
    """The links to where a PDU or a chassis keeps its total, best first."""
    return _links(resource, "Metrics", "EnvironmentMetrics", "Power")


def suggest_total_sensor(url: str, resource: Any) -> str | None:
    """Advice for a chassis that has its total only in a sensor, under a name of the vendor's choice."""
    members = value_at(resource, "Members")
    links = [str(value_at(member, _ID)) for member in members] if isinstance(members, list) else []
    if totals := [link for link in links if _TOTAL.search(link.rstrip("/").rpartition("/")[2])]:
        return f"the sensor of the total, such as {totals[0]}"
    chassis = _CHASSIS.search(url) or _CHASSIS.search(str(value_at(resource, _ID)))
    folders = _links(resource, "Sensors")
    if chassis:
        folders.append(f"{chassis[1]}/Sensors")
    return f"the sensor of the total, which on a DGX is {folders[0].rstrip('/')}/PWR_SYSTEM" if folders else None


def suggest_resource(resource: Any) -> str:
    """Advice for a URL that names a collection, or something else with no reading."""
    if members := _links(value_at(resource, "Members"), "0"):
        return f"one member, such as {members[0]}"
    if collections := _links(resource, *_EQUIPMENT):
        return " or ".join(f"{collection}/ID/Metrics" for collection in collections[:3])
    if value_at(resource, "EquipmentType") and isinstance(own := value_at(resource, _ID), str):
        return f"{own}/Metrics or {own}/Mains/ID"
    return "a PDU's Metrics, a Circuit, or a chassis's EnvironmentMetrics or Power, or set pointer"
