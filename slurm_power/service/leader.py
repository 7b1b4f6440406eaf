"""Which of the controllers' watchdogs and prioritizers acts: the one beside the active slurmctld."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically
from slurm_power.history.records import Event, new_id
from slurm_power.service.daemon import Daemon
from slurm_power.service.hosts import names_this_host, place_among
from slurm_power.service.shared import pack, unpack

# leaving: it starts nothing more, but the daemon may still be in the middle of a cycle.
Role = Literal["standby", "claiming", "acting", "leaving"]


class LeaderLease(Struct, frozen=True, kw_only=True):
    role: Role = "standby"
    term: int = 0  # The highest is that of the one who acted last.
    beat: str = ""  # new with each write


class LeaderLeases:
    """The other hosts' seats, and when each was last seen to change."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[LeaderLease, float]] = {}

    def note(self, seats: Mapping[str, LeaderLease], now_s: float) -> None:
        for host, seat in seats.items():
            if host not in self._seen or self._seen[host][0] != seat:
                self._seen[host] = seat, now_s

    def live(self, now_s: float, expiry_s: float) -> dict[str, LeaderLease]:
        return {host: seat for host, (seat, changed_s) in self._seen.items() if now_s - changed_s < expiry_s}

    def latest(self) -> tuple[int, str]:
        """The highest term, and whose it is."""
        return max(((seat.term, host) for host, (seat, _) in self._seen.items()), default=(0, ""))


def next_role(
    host: str, own: LeaderLease, rivals: Mapping[str, LeaderLease], *, is_beside: bool | None, is_at_work: bool
) -> Role:
    """`rivals` were read after `own` was written. `is_beside` the active slurmctld is None while none answers."""
    claimants = [name for name, seat in rivals.items() if seat.role == "claiming"]
    holders = [seat for seat in rivals.values() if seat.role in ("acting", "leaving")]
    if own.role == "acting":
        # While no slurmctld answers it stays, so that a restart of slurmctld is no takeover.
        must_yield = is_beside is False or (is_beside is None and bool(claimants))
        return "leaving" if must_yield or any(seat.term > own.term for seat in holders) else "acting"
    if own.role == "leaving":
        return "leaving" if is_at_work else "standby"
    if not is_beside or any(name < host for name in claimants):
        return "standby"
    return "acting" if own.role == "claiming" and not claimants and not holders else "claiming"


log = logging.getLogger(__name__)

_ROUND_S = 1.0
# The holder starts nothing once its seat is this old. The others wait longer, by the time of one Slurm command.
_TRUST_S = 10.0
_LOCATE_S = 2.0


def _read_seats(folder: Path) -> dict[str, LeaderLease]:
    seats = {}
    for name in os.listdir(folder):
        if name.endswith(".json") and not name.startswith("."):
            data = (folder / name).read_bytes()
            # One that cannot be understood is taken to act for as long as it keeps changing.
            seats[name.removesuffix(".json")] = unpack(data, LeaderLease) or LeaderLease(role="acting", beat=data.hex())
    return seats


class Leadership:
    """Slurm and the shared folder are waited for on threads of its own, which one controller alone never starts."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._has_started = False
        self._located: tuple[bool | None, float] = None, -math.inf  # whether this host should act, and as of when
        self._bench = LeaderLeases()
        self._lock = threading.Lock()
        self._seat = LeaderLease()
        self._has_recalled = False
        self._trusted_until_s = -math.inf
        self._is_at_work = False

    @property
    def is_ours(self) -> bool:
        """Never blocks. Ask before each cycle: after a True, no other host begins until this has given a False."""
        config = self._daemon.config
        if len(config.controller.hosts) == 1:
            return True
        if not self._has_started:
            self._has_started = True
            self._repeat(self._locate)
            if config.paths.shared:
                self._repeat(partial(self._take_turn, config.paths.shared))
        if not config.paths.shared:
            return bool(self._located[0])
        with self._lock:
            self._is_at_work = self._seat.role == "acting" and time.monotonic() < self._trusted_until_s
            return self._is_at_work

    def _repeat(self, step: Callable[[], float]) -> None:
        def run() -> None:
            while not self._daemon.stopping.is_set():
                sleep_s = self._daemon.attempt(step)
                self._daemon.stopping.wait(_ROUND_S if sleep_s is None else sleep_s)

        threading.Thread(target=run, name="leader", daemon=True).start()

    def _locate(self) -> float:
        config, asked_s = self._daemon.config, time.monotonic()
        if config.paths.shared:
            try:
                self._located = _is_beside_slurmctld(config), asked_s
            except SlurmPowerError:
                self._located = None, asked_s
                raise
        elif (place := place_among(config.controller.hosts)) is not None:
            self._located = place == 0, asked_s
        elif self._located[0] is None:  # Otherwise the name server is away for a moment.
            hosts = ", ".join(config.controller.hosts)
            raise SlurmPowerError(f"not acting, since none of {hosts} is this host; correct `[controller] hosts`")
        return _LOCATE_S

    def _take_turn(self, shared: Path) -> float:
        config, host = self._daemon.config, self._daemon.host
        if not shared.is_dir():  # Made here, it would be on this host's own disk.
            raise SlurmPowerError(f"not acting, since {shared} is missing; mount it, or run install")
        folder = make_folder(shared / self._daemon.name / "seats")
        if not self._has_recalled:
            self._seat = LeaderLease(term=_read_seats(folder).get(host, LeaderLease()).term)
            self._has_recalled = True
        written_s = time.monotonic()
        write_atomically(folder / f"{host}.json", pack(replace(self._seat, beat=new_id())))
        read_s = time.monotonic()
        others = {name: seat for name, seat in _read_seats(folder).items() if name != host}
        self._bench.note(others, time.monotonic())
        before = self._seat
        self._move(config, self._bench.live(read_s, _TRUST_S + config.slurm.timeout_s), written_s)
        if self._seat.role == before.role:
            return _ROUND_S
        self._announce(before)
        return 0

    def _move(self, config: Config, rivals: dict[str, LeaderLease], written_s: float) -> None:
        with self._lock:
            seat, now_s = self._seat, time.monotonic()
            is_beside, located_s = self._located
            if now_s - located_s > _TRUST_S + 2 * config.slurm.timeout_s:
                is_beside = None
            role = next_role(self._daemon.host, seat, rivals, is_beside=is_beside, is_at_work=self._is_at_work)
            if seat.role == "acting" and now_s >= self._trusted_until_s:
                role = "leaving"  # Another may have acted meanwhile, so the daemon must read its state anew.
            is_new = role == "acting" and seat.role != "acting"
            term = max(seat.term, self._bench.latest()[0]) + 1 if is_new else seat.term
            self._seat, self._trusted_until_s = LeaderLease(role=role, term=term), written_s + _TRUST_S

    def _announce(self, before: LeaderLease) -> None:
        daemon, (term, other) = self._daemon, self._bench.latest()
        if self._seat.role == "acting" and term > before.term:
            summary = f"the {daemon.name} on {daemon.host} has taken over from the one on {other}"
            details = {"part": daemon.name, "host": daemon.host, "from": other}
            daemon.record(Event(kind="takeover", summary=summary, details=details))
        elif self._seat.role == "acting":
            log.info("acting: this host has the active slurmctld")
        elif before.role == "acting":
            log.warning("standing by: another slurmctld is active, or the shared folder was away too long")


def _is_beside_slurmctld(config: Config) -> bool:
    controllers, active = config.slurm.commands().controllers()
    is_here = [any(map(names_this_host, names.split(","))) for names in controllers]
    # Where the daemons have hosts of their own, the first one acts.
    return is_here[active] if any(is_here) else place_among(config.controller.hosts) == 0
