"""A stand-in for systemd, and for the technician who switches a fenced node on again."""

import contextlib
import math
from collections import defaultdict

from slurm_power.errors import SlurmPowerError
from slurm_power.lab import cluster
from slurm_power.lab.services import log_name, service_names
from tests.chaos import eyes

_START_S = 10  # in which a daemon on a busy machine has read its config and opened its files


class Supervisor:
    def __init__(self, world):
        self._world = world
        self._absent_s = defaultdict(lambda: -math.inf)  # by service: when it was last seen not to run
        self._starting, self._down = set(), set()
        self._starts = defaultdict(int)  # by service: how often its log told of a start before it was last started

    def look(self):
        """As `Restart=always` does. A daemon that has died by itself is a breach all the same."""
        world = self._world
        held = +world.held_down
        running = cluster.ask_service_manager(world.lab, "list")
        for service in service_names(world.lab):
            if service in running:
                self._see_running(service)
                continue
            world.deeds.touch(service, world.now_s)
            node = service.partition(":")[2]
            is_off = bool(node) and not eyes.has_power(world.board(node))
            if not is_off and service not in self._down | world.killed:
                self._judge_death(service)
            self._absent_s[service] = world.now_s
            self._down.add(service)
            self._starting.add(service)
            if not held[service] and not world.held_down[service]:
                if is_off:
                    self._switch_on(node)
                world.killed.discard(service)
                self._down.remove(service)
                self._starts[service] = self._log(service).count(" started with ")
                cluster.ask_service_manager(world.lab, "start", service)

    def _see_running(self, service):
        self._down.discard(service)
        if service in self._starting:
            self._world.deeds.touch(service, self._world.now_s)
            with contextlib.suppress(SlurmPowerError):
                cluster.ask_service_manager(self._world.lab, "probe", service)
                self._starting.remove(service)

    def _log(self, service):
        return (self._world.lab.logs / log_name(service)).read_text(errors="replace")

    def _judge_death(self, service):
        world = self._world
        if service in cluster.ask_service_manager(world.lab, "list"):  # Its node has just been switched on.
            return
        last_words = self._log(service).rstrip().rpartition("\n")[2]
        if not last_words.startswith("slurm-power: ") or not self._had_reason_to_refuse(service):
            world.judge.breaches.add(world.now_s, "crash", service, f"ended by itself, after: {last_words[:300]}")

    def _had_reason_to_refuse(self, service):
        """Only a daemon that is starting may give up, and only for what it met then."""
        world = self._world
        reasons = ["config", "disk:controller", "history"] if service == "recorder" else ["config"]
        age_s = world.now_s - self._absent_s[service]
        has_not_started = self._log(service).count(" started with ") == self._starts[service]  # as if it was stopped
        was_starting = age_s < _START_S or service in self._starting or has_not_started
        return was_starting and world.deeds.calm_s(reasons, world.now_s) <= age_s

    def _switch_on(self, node):
        """A fence can come just after its node has woken, which makes that outage last longer."""
        world = self._world
        world.note(f"    {node} is off, and is switched on")
        world.killed -= {f"agent:{node}", f"slurmd:{node}"}
        outages = [fault for fault in world.deeds.faults if fault.node == node and fault.is_outage]
        if outages and not outages[-1].is_past:
            outages[-1].until_s, outages[-1].was_off = world.now_s, True
        else:
            world.judge.breaches.add(world.now_s, "drain", node, "is healthy, but was switched off")
