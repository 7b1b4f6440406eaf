"""Stores, reads and changes the pauses of `slurm-power pause`.

Each part has a file of its own, so that the recorder and any watchdog can all make changes without a lock.
"""

import os
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from slurm_power.config.schema import Config
from slurm_power.config.types import PartName
from slurm_power.errors import SlurmPowerError
from slurm_power.files import write_atomically
from slurm_power.history.records import Event
from slurm_power.service.access import Access
from slurm_power.service.hosts import own_index_in
from slurm_power.service.shared import SharedFolderError, pack, run_with_timeout, unpack
from slurm_power.text import printable, quoted
from slurm_power.units import format_instant
from slurm_power.wire.messages import PauseRequest
from slurm_power.wire.rpc import Caller, NoResponseError, ask

# The parts that can be paused, and what a pause of each stops.
PAUSABLE_PARTS: dict[PartName, str] = {
    "watchdog": "the watchdog's drains and requeues",
    "prioritizer": "the prioritizer's site factors",
    "dimmer": "dimmerd's requeues",
}
MAX_PAUSE_S = 365 * 86_400
MAX_REASON_CHARACTERS = 200


class Pause(Struct, frozen=True, kw_only=True):
    set_by: str
    set_at: float
    ends_at: float | None = None
    reason: str = ""
    is_presumed: bool = False  # The file cannot be read, and `reason` says why.

    def is_in_force(self, now: float) -> bool:
        return self.ends_at is None or now < self.ends_at

    def describe(self, part: PartName) -> str:
        if self.is_presumed:
            return f"{PAUSABLE_PARTS[part]} count as paused, since {self.reason}"
        until = f" until {format_instant(self.ends_at)}" if self.ends_at else ""
        reason = f": {printable(self.reason)}" if self.reason else ""
        return f"{PAUSABLE_PARTS[part]} are paused by {self.set_by}{until}{reason}"


def pause_file(folder: Path, part: PartName) -> Path:
    return folder / f"pause-{part}.json"


def _read(config: Config, part: PartName) -> Pause | None:
    path = pause_file(config.paths.shared_dir, part)
    try:
        # List the folder, since NFS can cache for a minute that a file is missing after another host has made it.
        if path.name not in os.listdir(path.parent):
            return None
        data = path.read_bytes()
    except FileNotFoundError:
        if config.paths.shared and not path.parent.exists():
            raise
        return None
    if not (pause := unpack(data, Pause)):
        raise SharedFolderError(f"{path} is damaged or from a newer release; run `slurm-power unpause {part}`")
    return pause


def last_pause(config: Config, part: PartName, now: float) -> Pause | None:
    """The stored pause, even if it has run out. If the file cannot be read, the part counts as paused."""
    try:
        return run_with_timeout(config.paths.shared_dir, partial(_read, config, part))
    except SharedFolderError as error:
        return Pause(set_by="unknown", set_at=now, reason=str(error), is_presumed=True)


def pause_of(config: Config, part: PartName, now: float) -> Pause | None:
    """The pause in force. It is cheap, never raises, and waits for a hung folder only once, for two seconds."""
    pause = last_pause(config, part, now)
    return pause if pause and pause.is_in_force(now) else None


def pause_event(part: PartName, pause: Pause) -> Event:
    return Event(kind="pause", summary=pause.describe(part), details={"part": part, **asdict(pause)})


def unpause_event(part: PartName, why: str) -> Event:
    return Event(kind="unpause", summary=f"{PAUSABLE_PARTS[part]} go on: {why}", details={"part": part})


def check_request(request: PauseRequest) -> Collection[PartName]:
    """Return the parts that the request is about."""
    if request.for_s is not None and not 0 < request.for_s <= MAX_PAUSE_S:
        raise SlurmPowerError(f"--for is {request.for_s:g} s; make it above 0 and at most 365 days")
    if len(request.reason) > MAX_REASON_CHARACTERS:
        raise SlurmPowerError(f"--reason has {len(request.reason)} characters; keep it to {MAX_REASON_CHARACTERS}")
    parts = [part for part in PAUSABLE_PARTS if request.part in (None, part)]
    if not parts:
        raise SlurmPowerError(f"{quoted(request.part or '')} cannot be paused; name one of {', '.join(PAUSABLE_PARTS)}")
    return parts


def handle_pause_request(
    config: Config, access: Access, caller: Caller, request: PauseRequest, record: Callable[[Event], None]
) -> dict[str, Any]:
    """Make the requested change, if any, and return the pauses that are then in force."""
    hosts, folder, now = config.controller.hosts, config.paths.shared_dir, time.time()
    if len(hosts) > 1 and not config.paths.shared and own_index_in(hosts):
        raise SlurmPowerError(f"with no `[paths] shared`, only {hosts[0]} keeps pauses; start the daemons there")
    if request.verb != "list":
        if not access.is_admin(caller.uid):
            raise SlurmPowerError(f"{caller.name} may not {request.verb}; run this as root or as the Slurm user")
        for part in check_request(request):
            path = pause_file(folder, part)
            if request.verb == "pause":
                ends_at = now + request.for_s if request.for_s else None
                pause = Pause(set_by=caller.name, set_at=now, ends_at=ends_at, reason=request.reason)
                run_with_timeout(folder, partial(write_atomically, path, pack(pause), durable=True))
                record(pause_event(part, pause))
            elif pause_of(config, part, now):
                run_with_timeout(folder, path.unlink)
                record(unpause_event(part, f"{caller.name} has lifted the pause"))
    pauses = {part: in_force for part in PAUSABLE_PARTS if (in_force := pause_of(config, part, now))}
    rows = [{"part": part, **asdict(pause), "summary": pause.describe(part)} for part, pause in pauses.items()]
    return {"pauses": rows}


def ask_pause(config: Config, request: PauseRequest) -> dict[str, Any]:
    """Try the recorder, then each watchdog. Go on after a refusal, as only one host may have lost the shared folder."""
    controller = config.controller
    hosts, query_port, control_port = controller.hosts, controller.query_port, controller.control_port
    refusals = []
    for host, port in [(hosts[0], query_port), *((host, control_port) for host in hosts)]:
        try:
            return ask("it", [host], port, config, request)
        except NoResponseError:
            continue
        except SlurmPowerError as error:
            refusals.append(error)
    where = f"the recorder ({hosts[0]} port {query_port}) nor a watchdog ({', '.join(hosts)} port {control_port})"
    raise refusals[0] if refusals else NoResponseError(f"neither {where} answers; check that one of them runs")
