"""Slurm and the agents as the watchdog sees them. The journal goes through JSON at each step, as in a restart."""

from dataclasses import replace

import msgspec

from slurm_power.config.load import parse_config
from slurm_power.slurm.records import HOLDS_NODES, Job, JobDetail, JobId, JobSize, Node
from slurm_power.watchdog.apply import ORDER
from slurm_power.watchdog.cycle import SlurmSetup, Snapshot
from slurm_power.watchdog.decide import decide
from slurm_power.watchdog.journal import Journal
from slurm_power.watchdog.nodes.liveness import ReceivedHeartbeat, Silence
from slurm_power.watchdog.nodes.probes import FenceState
from slurm_power.wire.messages import Finding, Heartbeat

STEP_S = 0.5
FENCE = '\n[[fence]]\ntype = "redfish"\nnodes = "n[1-20]"\nurl = "https://%n-bmc.invalid"\n'


class World:
    def __init__(self, settings="", nodes=4, *, has_fence=True):
        self.has_fence, self.fence_error, self.fences, self.fenced = has_fence, "", {}, []
        self.reservations, self.preemptible, self.dependents, self.host = set(), (), (), "ctl"
        self.has_core_reservation, self.suspects, self.user_jobs = False, {}, {}
        self.configure(settings)
        self.nodes = {}
        for number in range(1, nodes + 1):
            self.set_node(f"n{number}", "IDLE")
        self.jobs, self.details, self.heartbeats, self.silences, self.events = {}, {}, {}, {}, {}
        self.journal, self.now, self.commands, self.done = Journal(), 1000.5, [], []
        self.refuses, self.refused = (), []  # the kinds of command that Slurm refuses, and the last of them
        self.pause, self.resets, self.kills_hang = None, {}, False

    def configure(self, settings):
        self.config = parse_config('mode = "enforce"\n[watchdog]\n' + settings + (FENCE if self.has_fence else ""))

    def set_node(self, name, *states, reason=""):
        self.nodes[name] = Node(name=name, states=frozenset(states), reason=reason, partitions=("p",), gpus=4)

    def run_job(self, raw, *nodes, attempt=0, can_requeue=True, array_id=None, has_gpus=True, **detail):
        job_id = JobId(raw=raw, array_id=array_id, array_task=raw if array_id else None)
        self.jobs[raw] = Job(
            id=job_id,
            state="RUNNING",
            attempt=attempt,
            uid=1,
            qos="",
            nodes=nodes,
            can_requeue=can_requeue,
            eligible_at=0,
        )
        self.details[raw] = JobDetail(size=JobSize(len(nodes), len(nodes), "gpu:1" if has_gpus else ""), **detail)

    def change(self, raw, **detail):
        self.details[raw] = replace(self.details[raw], **detail)

    def restart(self, raw, *nodes):
        self.set_state(raw, "RUNNING", nodes=nodes)

    def end_job(self, raw, state, reason="", **detail):
        self.jobs[raw] = replace(self.jobs[raw], state=state)
        self.change(raw, ended_at=int(self.now), reason=reason, **detail)

    def set_state(self, raw, state, **more):
        self.jobs[raw] = replace(self.jobs[raw], state=state, **more)

    def finding(self, node="n1", action="requeue", code="xid48", **more):
        usual = {"time": self.now, "meaning": "bad", "evidence": "", "remedy": "reset", "boot_id": "first"}
        return Finding(node=node, code=code, action=action, **usual | {"gpu_uuid": "GPU-a"} | more)

    def heartbeat(self, node="n1", **more):
        self.heartbeats[node] = Heartbeat(
            node=node, **{"boot_id": "first", "is_checked": True, "gpu_uuids": ("GPU-a",)} | more
        )
        self.silences.pop(node, None)

    def fall_silent(self, *nodes, verdict="dead", **more):
        """The other nodes' agents are heard, unless they have fallen silent too."""
        for node in self.nodes.keys() - self.heartbeats.keys() - self.silences.keys():
            self.heartbeat(node)
        for node in nodes:
            self.heartbeats.pop(node, None)
            self.silences[node] = Silence(verdict, self.now - 20, **more)

    def _in_reservation(self, name):
        return [raw for raw, detail in self.details.items() if detail.reservation == name]

    def step(self, *findings, obeys=True, saves=True):
        snapshot = Snapshot(
            slurm=SlurmSetup(
                self.slurm_version,
                len(self.nodes),
                can_boost=self.can_boost,
                prolog_makes_container=self.prolog_makes_container,
            ),
            nodes=self.nodes,
            jobs=self.jobs,
            details=self.details,
            findings=findings,
            silences=self.silences,
            reservations={name: self._in_reservation(name) for name in self.reservations},
            preemptible=self.preemptible,
            has_core_reservation=self.has_core_reservation,
            suspects=self.suspects,
            dependents=self.dependents,
            user_jobs={1: self.user_jobs},
            slurmctld_started_at=self.slurmctld_started_at,
            heartbeats={node: ReceivedHeartbeat(heartbeat, self.now) for node, heartbeat in self.heartbeats.items()},
            pause=self.pause,
            done=self.done,
            refused=self.refused,
            fences=self.fences,
            has_all_findings=self.has_all_findings,
            host=self.host,
        )
        plan = decide(self.journal, snapshot, self.config, self.now)
        for node in set(plan.to_fence) - self.fences.keys():
            self.fenced.append(node)
            self.fences[node] = FenceState(self.now, self.fence_error)
        if saves:
            self.journal = msgspec.json.decode(msgspec.json.encode(plan.journal), type=Journal)
        for event in plan.events:
            if event.id not in self.events or event.revision > self.events[event.id].revision:
                self.events[event.id] = event
        tried, self.resets = plan.commands if obeys and saves else [], plan.resets
        self.refused = [command for command in tried if command.action.__name__ in self.refuses]
        self.done = [command for command in tried if command not in self.refused]
        self.stranded, self.to_probe_again = plan.stranded, plan.to_probe_again
        for command in self.done:
            self.commands.append(command)
            self.obey(command.action.__name__, *command.arguments)
        self.now += STEP_S

    slurm_version = (24, 11)
    slurmctld_started_at, leaves_requeues_unfinished = 0, False
    prolog_makes_container, can_boost, has_all_findings = False, True, True

    def _requeue(self, job):
        for part in [part for part in self.jobs.values() if job.id.het_id and part.id.het_id == job.id.het_id] or [job]:
            state, nodes = ("COMPLETING", part.nodes[:1]) if self.kills_hang else ("PENDING", ())
            if part.state == "SUSPENDED" and self.details[part.id.raw].has_no_priority:
                self.change(part.id.raw, reason="JobHeldAdmin")
            if state == "PENDING":
                self.change(part.id.raw, batch_host="n1" if self.leaves_requeues_unfinished else "")
            self.jobs[part.id.raw] = replace(
                part, state=state, attempt=part.attempt + 1, nodes=nodes, eligible_at=self.now + 121
            )

    def _raw_id(self, label):
        return next(raw for raw, job in self.jobs.items() if label in (str(job.id), str(raw)))

    def _set_dependencies(self, anew):
        self.dependents = [one._replace(dependency=anew.get(one.job_id, one.dependency)) for one in self.dependents]

    def obey(self, *call):  # noqa: C901 (one flat case for each command)
        match call:
            case "drain", node, reason:
                self.set_node(node, *self.nodes[node].states, "DRAIN", reason=reason)
            case "set_down", node, reason:
                self.set_node(node, "DOWN", "DRAIN", reason=reason)
                self.kills_hang = False
                for job in [job for job in self.jobs.values() if node in job.nodes]:
                    if job.state == "COMPLETING":
                        self.jobs[job.id.raw] = replace(job, state="PENDING", nodes=())
                        self.change(job.id.raw, batch_host=node)  # as an old Slurm leaves it
                    elif job.state not in HOLDS_NODES:
                        continue
                    elif job.can_requeue:
                        self._requeue(job)
                    else:
                        self.end_job(job.id.raw, "NODE_FAIL")
            case "restore", dependencies:
                self._set_dependencies(dict(dependencies))
            case "cancel_and_requeue", requeues, dependents, _:
                self._set_dependencies({raw: f"after:{parent}+99999" for raw, parent in dependents})
                for requeue in requeues:
                    self.obey("requeue", *requeue)
            case "requeue", job, is_held:
                self.change(job.id.raw, reason="JobHeldUser" if is_held else "")
                self._requeue(job)
            case "cancel_waiting", label:
                self.end_job(int(label), "CANCELLED")
            case "hold", label:
                self.change(self._raw_id(label), reason="JobHeldUser")
            case "keep_for_job", name, *_:
                self.reservations.add(name)
            case "boost", labels, reservation, nice:
                for raw in map(self._raw_id, labels):
                    self.change(raw, nice=nice, reservation=reservation or self.details[raw].reservation)
            case "set_nice", label, nice:
                self.change(self._raw_id(label), nice=nice)
            case "move_job", label, reservation:
                self.change(self._raw_id(label), reservation=reservation)
            case "delete_for_job", name:
                self.reservations.remove(name)
                for raw in self._in_reservation(name):
                    self.change(raw, reservation="")
            case "clear_requeue_delay", job:
                self.jobs[job.id.raw] = replace(job, eligible_at=self.now)
            case "resume", node:
                self.set_node(node, "IDLE")

    def settle(self, *findings):
        self.step(*findings)
        for _ in range(12):
            self.step()

    def wait(self, seconds):
        self.now += seconds
        self.settle()

    def did(self, *names):
        """The arguments of each command of these kinds."""
        assert set(names) <= {action.__name__ for action in ORDER}
        return [command.arguments for command in self.commands if command.action.__name__ in names]

    @property
    def command_names(self):
        return [command.action.__name__ for command in self.commands]

    def order_of(self, *names):
        return [name for name in self.command_names if name in names]

    @property
    def kinds(self):
        return [event.kind for event in self.events.values()]

    @property
    def drained(self):
        return [name for name, node in self.nodes.items() if node.is_drained]

    def event(self, kind):
        (event,) = (event for event in self.events.values() if event.kind == kind)
        return event
