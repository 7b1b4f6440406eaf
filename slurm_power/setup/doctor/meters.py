"""Checks of the panel meters."""

import time
from collections.abc import Iterator
from contextlib import closing

from slurm_power.config.schema import Config
from slurm_power.meters.poller import Poller
from slurm_power.meters.reading import Reading
from slurm_power.setup.doctor.results import CheckContext, CheckResult, fault, skipped, split_fix, warning

_POLL_ONCE_S = 3600.0
# No breaker carries this many times its budget, so such a reading has the wrong scale or is another meter's.
_MAX_READING_RATIO = 5
# A reading this far below the budget comes from a wrong Modbus word order, or from kilowatts taken for watts.
_MIN_READING_RATIO = 0.002


def _format_reading(reading: Reading) -> str:
    parts = []
    if reading.watts is not None:
        parts.append(f"{reading.watts:.6g} W" if reading.watts < 1 else f"{reading.watts:.0f} W")
    parts += [f"L{line} {value:.1f} A" for line, value in enumerate(reading.amps or (), start=1)]
    return ", ".join(parts)


def _is_plausible(value: float, rating: float) -> bool:
    return _MIN_READING_RATIO <= value / rating <= _MAX_READING_RATIO


def read_meters(config: Config) -> Iterator[CheckResult]:
    """Read each meter once, with the code that dimmerd uses."""
    started_s = time.monotonic()
    with closing(
        Poller({device.name: device.meter for device in config.device if device.meter}, _POLL_ONCE_S)
    ) as poller:
        poller.wait_for_all()
    for device in config.device:
        if device.name in poller.errors:
            yield fault(*split_fix(f"{device.name}'s meter: {poller.errors[device.name]}"))
        elif reading := poller.readings.get(device.name):
            message = f"{device.name}'s meter reads {_format_reading(reading)}"
            if reading.watts and not _is_plausible(reading.watts, device.budget):
                yield warning(
                    f"{message}, for a budget of {device.budget:.0f} W", "check its scale against its display"
                )
            elif reading.amps and device.amps and not _is_plausible(max(reading.amps), device.amps):
                yield warning(
                    f"{message}, for a rating of {device.amps:g} A", "check its amps' scale against its display"
                )
            elif (age_s := started_s - reading.taken_s) > config.dimmer.window_s:
                yield warning(
                    f"{message}, but as of {age_s:.0f} s ago", f"scrape it every {config.dimmer.interval_s:g} s"
                )
            else:
                yield CheckResult("ok", message)


def check_meters(context: CheckContext) -> Iterator[CheckResult]:
    if not any(device.meter for device in context.config.device):
        yield skipped("the config has no meter")
    elif "controller" not in context.roles or not context.is_privileged:
        yield skipped("root reads them, on the controller")
    else:
        yield from read_meters(context.config)
