"""Chooses which controller's watchdog or prioritizer acts: the one on the host of the active slurmctld.

What Slurm reports may be stale, so each host also keeps a lease file in the shared folder. A host claims the role by
writing its lease, and acts only if it then reads no live rival. So two never act at once.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically
from slurm_power.history.records import Event, new_id
from slurm_power.service.daemon import Daemon
from slurm_power.service.hosts import names_this_host, own_index_in
from slurm_power.service.shared import pack, unpack

log = logging.getLogger(__name__)

# A daemon that is leaving starts no new cycle, but may still be in the middle of one.
Role = Literal["standby", "claiming", "acting", "leaving"]

_RENEW_EVERY_S = 1.0
# The leader starts no cycle once its lease is this old. The others wait longer, by the timeout of one Slurm command.
_LEASE_S = 10.0
_LOCATE_EVERY_S = 2.0


class LeaderLease(Struct, frozen=True, kw_only=True):
    role: Role = "standby"
    term: int = 0  # Each new leader takes a higher one.
    nonce: str = field(default="", name="beat")  # New with each write, which shows that the writer is alive.


class LeaderLeases:
    """The other hosts' leases, and when each was last seen to change."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[LeaderLease, float]] = {}

    def update(self, leases: Mapping[str, LeaderLease], now_s: float) -> None:
        for host, lease in leases.items():
            if host not in self._seen or self._seen[host][0] != lease:
                self._seen[host] = lease, now_s

    def live(self, now_s: float, expiry_s: float) -> dict[str, LeaderLease]:
        return {host: lease for host, (lease, changed_s) in self._seen.items() if now_s - changed_s < expiry_s}

    def latest(self) -> tuple[int, str]:
        """The highest term, and its host."""
        return max(((lease.term, host) for host, (lease, _) in self._seen.items()), default=(0, ""))


def next_role(
    host: str, own: LeaderLease, rivals: Mapping[str, LeaderLease], *, should_lead: bool | None, is_in_cycle: bool
) -> Role:
    """`rivals` must have been read after `own` was written. `should_lead` is None while no slurmctld answers."""
    claimants = [name for name, lease in rivals.items() if lease.role == "claiming"]
    holders = [lease for lease in rivals.values() if lease.role in ("acting", "leaving")]
    if own.role == "acting":
        # While no slurmctld answers it stays, so that a restart of slurmctld is no takeover.
        must_yield = should_lead is False or (should_lead is None and bool(claimants))
        return "leaving" if must_yield or any(lease.term > own.term for lease in holders) else "acting"
    if own.role == "leaving":
        return "leaving" if is_in_cycle else "standby"
    if not should_lead or any(name < host for name in claimants):
        return "standby"
    return "acting" if own.role == "claiming" and not claimants and not holders else "claiming"


def _read_leases(folder: Path) -> dict[str, LeaderLease]:
    leases = {}
    for name in os.listdir(folder):
        if name.endswith(".json") and not name.startswith("."):
            data = (folder / name).read_bytes()
            # A lease that cannot be decoded counts as a leader's for as long as it keeps changing.
            lease = unpack(data, LeaderLease) or LeaderLease(role="acting", nonce=data.hex())
            leases[name.removesuffix(".json")] = lease
    return leases


class Leadership:
    """Waits for Slurm and the shared folder on threads of its own. With a single controller it starts none."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._has_started = False
        self._should_lead: tuple[bool | None, float] = None, -math.inf  # and when that was checked
        self._other_leases = LeaderLeases()
        self._lock = threading.Lock()
        self._lease = LeaderLease()
        self._has_loaded_term = False
        self._lease_ends_s = -math.inf
        self._is_in_cycle = False

    @property
    def is_leader(self) -> bool:
        """Check this before each cycle; it never blocks. After a True, no other host acts until this returns False."""
        config = self._daemon.config
        if len(config.controller.hosts) == 1:
            return True
        if not self._has_started:
            self._has_started = True
            self._daemon.repeat_on_thread("leader", self._locate_slurmctld, _RENEW_EVERY_S)
            if config.paths.shared:
                self._daemon.repeat_on_thread("leader", partial(self._renew_lease, config.paths.shared), _RENEW_EVERY_S)
        if not config.paths.shared:
            return bool(self._should_lead[0])
        with self._lock:
            self._is_in_cycle = self._lease.role == "acting" and time.monotonic() < self._lease_ends_s
            return self._is_in_cycle

    def _locate_slurmctld(self) -> float:
        config, asked_s = self._daemon.config, time.monotonic()
        if config.paths.shared:
            try:
                self._should_lead = _is_beside_slurmctld(config), asked_s
            except SlurmPowerError:
                self._should_lead = None, asked_s
                raise
        elif (index := own_index_in(config.controller.hosts)) is not None:
            self._should_lead = index == 0, asked_s
        elif self._should_lead[0] is None:  # Otherwise DNS is only down for a moment.
            hosts = ", ".join(config.controller.hosts)
            raise SlurmPowerError(f"not acting, since none of {hosts} is this host; correct `[controller] hosts`")
        return _LOCATE_EVERY_S

    def _renew_lease(self, shared: Path) -> float:
        config, host = self._daemon.config, self._daemon.host
        if not shared.is_dir():  # If we created it, it would be on this host's own disk.
            raise SlurmPowerError(f"not acting, since {shared} is missing; mount it, or run install")
        folder = make_folder(shared / self._daemon.name / "seats")  # the first release's name for leases
        if not self._has_loaded_term:
            self._lease = LeaderLease(term=_read_leases(folder).get(host, LeaderLease()).term)
            self._has_loaded_term = True
        written_s = time.monotonic()
        write_atomically(folder / f"{host}.json", pack(replace(self._lease, nonce=new_id())))
        read_s = time.monotonic()
        others = {name: lease for name, lease in _read_leases(folder).items() if name != host}
        self._other_leases.update(others, time.monotonic())
        before = self._lease
        self._update_role(config, self._other_leases.live(read_s, _LEASE_S + config.slurm.timeout_s), written_s)
        if self._lease.role == before.role:
            return _RENEW_EVERY_S
        self._report_change(before)
        return 0

    def _update_role(self, config: Config, rivals: dict[str, LeaderLease], written_s: float) -> None:
        with self._lock:
            lease, now_s = self._lease, time.monotonic()
            should_lead, located_s = self._should_lead
            if now_s - located_s > _LEASE_S + 2 * config.slurm.timeout_s:
                should_lead = None
            role = next_role(self._daemon.host, lease, rivals, should_lead=should_lead, is_in_cycle=self._is_in_cycle)
            if lease.role == "acting" and now_s >= self._lease_ends_s:
                role = "leaving"  # Another may have acted meanwhile, so the daemon must read its state anew.
            is_new = role == "acting" and lease.role != "acting"
            term = max(lease.term, self._other_leases.latest()[0]) + 1 if is_new else lease.term
            self._lease = LeaderLease(role=role, term=term)
            self._lease_ends_s = written_s + _LEASE_S

    def _report_change(self, before: LeaderLease) -> None:
        daemon = self._daemon
        term, other = self._other_leases.latest()
        if self._lease.role == "acting" and term > before.term:
            summary = f"the {daemon.name} on {daemon.host} has taken over from the one on {other}"
            details = {"part": daemon.name, "host": daemon.host, "from": other}
            daemon.record(Event(kind="takeover", summary=summary, details=details))
        elif self._lease.role == "acting":
            log.info("acting: this host has the active slurmctld")
        elif before.role == "acting":
            log.warning("standing by: another slurmctld is active, or the shared folder was away too long")


def _is_beside_slurmctld(config: Config) -> bool:
    controllers, active = config.slurm.client().controllers()
    is_here = [any(map(names_this_host, names.split(","))) for names in controllers]
    # Where the daemons have hosts of their own, the first one acts.
    return is_here[active] if any(is_here) else own_index_in(config.controller.hosts) == 0
