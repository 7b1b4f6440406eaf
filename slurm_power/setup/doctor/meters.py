"""Checks of the panel meters."""

import time
from collections.abc import Iterator
from contextlib import closing

from slurm_power.config.schema import Config
from slurm_power.meters.poller import Poller
from slurm_power.meters.reading import Reading
from slurm_power.setup.doctor.findings import CheckContext, Finding, fault, skipped, warning
from slurm_power.setup.doctor.host import is_owner

_ONCE_S = 3600.0
# No breaker carries this many budgets, so the scale or the meter is the wrong one.
_MAX_BUDGETS = 5
# What a wrong word order gives, or kilowatts taken for watts.
_MIN_BUDGETS = 0.002


def _shown(reading: Reading) -> str:
    watts = (
        [] if reading.watts is None else [f"{reading.watts:.6g} W" if reading.watts < 1 else f"{reading.watts:.0f} W"]
    )
    amps = [f"L{line} {value:.1f} A" for line, value in enumerate(reading.amps or (), start=1)]
    return ", ".join(watts + amps)


def read_meters(config: Config) -> Iterator[Finding]:
    """One reading of each, by the same path as dimmerd's."""
    started_s = time.monotonic()
    with closing(Poller({device.name: device.meter for device in config.device if device.meter}, _ONCE_S)) as poller:
        poller.wait_for_all()
    for device in config.device:
        if device.name in poller.errors:
            yield fault(*f"{device.name}'s meter: {poller.errors[device.name]}".rsplit("; ", 1))
        elif reading := poller.readings.get(device.name):
            said = f"{device.name}'s meter reads {_shown(reading)}"
            if reading.watts and not _MIN_BUDGETS <= reading.watts / device.budget <= _MAX_BUDGETS:
                yield warning(f"{said}, for a budget of {device.budget:.0f} W", "check its scale against its display")
            elif reading.amps and device.amps and not _MIN_BUDGETS <= max(reading.amps) / device.amps <= _MAX_BUDGETS:
                yield warning(f"{said}, for a rating of {device.amps:g} A", "check its amps' scale against its display")
            elif (age_s := started_s - reading.taken_s) > config.dimmer.window_s:
                yield warning(f"{said}, but as of {age_s:.0f} s ago", f"scrape it every {config.dimmer.interval_s:g} s")
            else:
                yield Finding("ok", said)


def check_meters(patient: CheckContext) -> Iterator[Finding]:
    if not any(device.meter for device in patient.config.device):
        yield skipped("the config has no meter")
    elif "controller" not in patient.roles or not is_owner(patient):
        yield skipped("root reads them, on the controller")
    else:
        yield from read_meters(patient.config)
