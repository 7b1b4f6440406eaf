"""Slurm and the agents as the watchdog sees them. The journal goes through JSON at each step, as in a restart."""

from dataclasses import replace

import msgspec

from slurm_power.config.load import parse_config
from slurm_power.slurm.moves import JobDetail
from slurm_power.slurm.records import JobId, JobStatus, Node
from slurm_power.watchdog import commands as c
from slurm_power.watchdog.decide import decide
from slurm_power.watchdog.journal import Journal
from slurm_power.watchdog.nodes.liveness import Heard, Silence
from slurm_power.watchdog.turn import Snapshot
from slurm_power.wire.messages import Finding, Heartbeat

STEP_S = 0.5


class World:
    def __init__(self, settings="", nodes=4):
        self.configure(settings)
        self.nodes = {}
        for number in range(1, nodes + 1):
            self.set_node(f"n{number}", "IDLE")
        self.jobs, self.details, self.heartbeats, self.silences, self.events = {}, {}, {}, {}, {}
        self.journal, self.now, self.commands, self.done = Journal(), 1000.5, [], []
        self.pause, self.resets, self.kills_hang = None, {}, False

    def configure(self, settings):
        self.config = parse_config('mode = "enforce"\n[watchdog]\n' + settings)

    def set_node(self, name, *states, reason=""):
        self.nodes[name] = Node(name=name, states=frozenset(states), reason=reason, partitions=("p",), gpus=4)

    def run_job(self, raw, *nodes, attempt=0, can_requeue=True, array_id=None, **detail):
        job_id = JobId(raw=raw, array_id=array_id, array_task=raw if array_id else None)
        self.jobs[raw] = JobStatus(
            id=job_id,
            state="RUNNING",
            attempt=attempt,
            uid=1,
            qos="",
            nodes=nodes,
            can_requeue=can_requeue,
            eligible_at=0,
        )
        self.details[raw] = JobDetail(**detail)

    def end_job(self, raw, state, reason=""):
        self.jobs[raw] = replace(self.jobs[raw], state=state)
        self.details[raw] = JobDetail(submitted_at=int(self.now), ended_at=int(self.now), reason=reason)

    def finding(self, node="n1", action="requeue", code="xid48", **more):
        usual = {"time": self.now, "meaning": "bad", "evidence": "", "remedy": "reset", "boot_id": "first"}
        return Finding(node=node, code=code, action=action, **usual | {"gpu_uuid": "GPU-a"} | more)

    def heartbeat(self, node="n1", **more):
        self.heartbeats[node] = Heartbeat(
            node=node, **{"boot_id": "first", "is_checked": True, "gpu_uuids": ("GPU-a",)} | more
        )
        self.silences.pop(node, None)

    def fall_silent(self, *nodes, verdict="dead"):
        for node in nodes:
            self.heartbeats.pop(node, None)
            self.silences[node] = Silence(verdict, self.now - 20)

    def step(self, *findings, obeys=True, saves=True):
        heard = {node: Heard(heartbeat, self.now) for node, heartbeat in self.heartbeats.items()}
        seen = Snapshot(self.nodes, self.jobs, findings, self.details, heard, self.silences, self.pause, self.done)
        seen = replace(seen, fleet_size=len(self.nodes), release=self.release)
        seen = replace(seen, slurmctld_started_at=self.slurmctld_started_at)
        plan = decide(self.journal, seen, self.config, self.now)
        if saves:
            self.journal = msgspec.json.decode(msgspec.json.encode(plan.journal), type=Journal)
        for event in plan.events:
            if event.id not in self.events or event.revision > self.events[event.id].revision:
                self.events[event.id] = event
        self.done, self.resets = plan.commands if obeys and saves else [], plan.resets
        self.stranded = plan.stranded
        for command in self.done:
            self.commands.append(command)
            self._obey(command)
        self.now += STEP_S

    release = (24, 11)
    slurmctld_started_at = 0

    def _requeue(self, job):
        for part in [part for part in self.jobs.values() if job.id.het_id and part.id.het_id == job.id.het_id] or [job]:
            state, nodes = ("COMPLETING", part.nodes[:1]) if self.kills_hang else ("PENDING", ())
            self.jobs[part.id.raw] = replace(
                part, state=state, attempt=part.attempt + 1, nodes=nodes, eligible_at=self.now + 121
            )

    def _obey(self, command):
        match command:
            case c.Drain(node, reason):
                self.set_node(node, *self.nodes[node].states, "DRAIN", reason=reason)
            case c.SetDown(node, reason):
                self.set_node(node, "DOWN", "DRAIN", reason=reason)
                self.kills_hang = False
                for job in [job for job in self.jobs.values() if node in job.nodes]:
                    if job.state == "COMPLETING":
                        self.jobs[job.id.raw] = replace(job, state="PENDING", nodes=())
                    elif job.can_requeue:
                        self._requeue(job)
                    else:
                        self.end_job(job.id.raw, "NODE_FAIL")
            case c.Requeue(job) | c.Renew(job):
                self._requeue(job)
            case c.ClearDelay(job):
                self.jobs[job.id.raw] = replace(job, eligible_at=self.now)
            case c.LiftHold(job):
                self.details[job.id.raw] = JobDetail()
            case c.Return(node):
                self.set_node(node, "IDLE")

    def settle(self, *findings):
        self.step(*findings)
        for _ in range(12):
            self.step()

    def wait(self, seconds):
        self.now += seconds
        self.settle()

    def did(self, *kinds):
        return [command for command in self.commands if isinstance(command, kinds)]

    @property
    def deeds(self):
        return [type(command).__name__ for command in self.commands]

    @property
    def kinds(self):
        return [event.kind for event in self.events.values()]

    @property
    def drained(self):
        return [name for name, node in self.nodes.items() if node.is_drained]

    def event(self, kind):
        (event,) = (event for event in self.events.values() if event.kind == kind)
        return event
