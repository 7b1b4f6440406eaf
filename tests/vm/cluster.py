"""The guests as one Slurm cluster, and what an admin and a user do on it."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

from slurm_power.errors import SlurmPowerError
from slurm_power.lab import redfish
from slurm_power.lab.cluster import wait_for
from slurm_power.lab.gpu_board import BoardState
from tests.vm.guests import CONTROLLER, NODES, Guest

DEADLINE_S = 600  # It holds a boot under software emulation, on a busy host.
CONFIG = "/etc/slurm/slurm-power.toml"
SETTINGS = """\
version = 1
mode = "enforce"

[controller]
hosts = "n1"

[caps]
min = "200W"
max = "700W"

# Slower than the defaults, since under software emulation these loops would take a whole core.
[agent]
interval_s = 3

[dimmer]
interval_s = 10
window_s = 25
lease_s = 60

[prioritizer]
interval_s = 60

[watchdog]
remedies = ["reset", "reboot"]
# For one fault after another on one node, all within one window of the brakes.
probation_s = 2
max_strikes = 100
drain_window_s = 86400

[[hardware]]
nodes = "n[1-3]"
gpus = 4
gpu_max = "700W"
overhead = "300W"

[[device]]
name = "rpp1"
budget = "10kW"
nodes = "n[1-3]"
"""


def dpkg_install(node):
    """A compute node gets the node package alone."""
    return f"dpkg --install /usr/src/slurm-power/dist/slurm-power{'' if node == CONTROLLER else '-node'}*.deb"


class Cluster:
    def __init__(self, lab):
        self.guests = {name: Guest(lab.folder.parent, name, lab.spec.ports["bmc"]) for name in NODES}
        self.controller = self.guests[CONTROLLER]
        self.nodes = ()
        self.since = 0.0
        self._lab = lab

    # These three are for the emulated BMCs.
    silent_bmcs = ()

    @property
    def off(self):
        return [name for name, guest in self.guests.items() if guest.is_off]

    def switch(self, node, *, on):
        (self.guests[node].power_on if on else self.guests[node].power_off)()

    def __getitem__(self, node):
        return self.guests[node]

    def each(self, action, nodes=None):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(action, [self[node] for node in nodes or self.nodes]))

    def everywhere(self, command):
        return self.each(lambda guest: guest.run(command))

    def until(self, what, probe, timeout_s=DEADLINE_S):
        return wait_for(what, probe, timeout_s, every_s=2)

    def boot(self, nodes):
        """With Slurm alone."""
        self.nodes = nodes
        self.each(Guest.insert_new_disk)
        self.each(Guest.power_on)
        self.each(Guest.wait_booted)
        self.wait_idle()

    def configure(self, *, has_fence):
        settings = SETTINGS
        if has_fence:
            password = redfish.password_path(self._lab).read_text()
            self.controller.run("umask 077; cat >/etc/slurm/bmc.password", text=password)
            settings += f"""
                [[fence]]
                type = "redfish"
                nodes = "n3"
                url = "http://bmc{redfish.SYSTEMS}/%n"
                username = "{redfish.USERNAME}"
                password_file = "/etc/slurm/bmc.password"
            """
        self.controller.run(f"cat >{CONFIG}", text=settings)

    def install(self, command):
        """Follow the install guide, with the controller first."""
        printed = self.controller.run(command)
        self.each(lambda guest: guest.run(command), self.nodes[1:])
        additions = dict(re.findall(r"Add to (?:/etc/slurm/)?([^\s,:]+)[^\n]*:\n((?:    .*\n)+)", printed))
        for name, lines in additions.items():
            self.each(lambda guest, name=name, lines=lines: guest.run(f"sed 's/^ *//' >>/etc/slurm/{name}", text=lines))
        self.restart_slurm()

    def restart_slurm(self):
        self.controller.run("systemctl restart slurmctld")
        self.everywhere("systemctl restart slurmd")
        self.until("the nodes", lambda: {self.node_state(node) for node in self.nodes} <= {"idle", "mixed"})

    def node_state(self, node):
        """With its reason, if it has one. Named only once, it could show as mixed long after its jobs have gone."""
        return self.controller.run(f"sinfo -hn {node},{node} -o '%T %E'").strip().removesuffix(" none")

    def wait_idle(self):
        try:
            self.until("idle nodes with no reason", lambda: {self.node_state(node) for node in self.nodes} == {"idle"})
        except SlurmPowerError as error:
            error.add_note(self.controller.run("sinfo -N -o '%N %T %E'; squeue"))
            raise

    def submit(self, options, script="srun beat"):
        return int(self.controller.run(f"sbatch --parsable {options}", "user1", f"#!/bin/sh\n{script}\n"))

    def job_state(self, job):
        return self.controller.run(f"squeue -hj {job} -t all -O State,RestartCnt").split()

    def output(self, job):
        return self.controller.attempt(f"cat /home/user1/slurm-{job}.out").stdout

    def wait_run(self, job, run, nodes=1):
        """What `beat` has said on each node, by the node's name."""

        def tasks():
            lines = re.findall(rf"(?m)^run={run} .*", self.output(job))
            found = [dict(word.split("=") for word in line.split()) for line in lines]
            return len(found) == nodes and {task["node"]: task for task in found}

        return self.until(f"run {run} of job {job}", tasks)

    def beats(self, node, job, run):
        """The times at which that run was at work on the node."""
        return [float(line) for line in self[node].attempt(f"cat /var/tmp/beats-{job}-{run}").stdout.split()]

    def wait_beat(self, node, job, run):
        count = len(self.beats(node, job, run))
        self.until(f"job {job} to work on {node}", lambda: len(self.beats(node, job, run)) > count)

    def gpus(self, node):
        """Read behind the back of NVML and of the agent."""
        digits = self[node].run("flock /dev/emulated-board od -An -v -tx1 /dev/emulated-board")
        return BoardState.from_buffer_copy(bytes.fromhex(digits)).gpus

    def caps_w(self, node):
        """By minor, for the GPUs that are below their maximum."""
        return {str(gpu.minor): gpu.limit_mw // 1000 for gpu in self.gpus(node) if gpu.limit_mw < gpu.max_mw}

    def events(self, kind):
        found = json.loads(self.controller.run("slurm-power events --json"))["events"]
        return [event for event in found if event["kind"] == kind and event["time"] >= self.since]

    def wait_event(self, kind):
        return self.until(f"a {kind} event", lambda: self.events(kind))[-1]

    def wait_armed(self, node):
        """Until the watchdog knows that the node would suspend its jobs."""
        roster = "cat /var/lib/slurm-power/watchdog/roster.json"
        self.until(f"{node}'s peers", lambda: node in json.loads(self.controller.run(roster))["data"]["armings"])

    def job_processes(self, node):
        """Each line begins with the process's state."""
        lines = self[node].attempt("ps --no-headers -o stat,pid,args -u user1 -C slurmstepd").stdout.splitlines()
        return [line for line in lines if not line.endswith("slurmstepd infinity")]  # That one holds Slurm's cgroup.

    def remains(self, node):
        """All that a job can leave behind."""
        places = self[node].run("find /sys/fs/cgroup -name 'job_*'; find /var/lib/job-containers -name '[0-9]*' -prune")
        return [*self.job_processes(node), *places.split(), *self.caps_w(node).items()]

    def assert_no_crash(self):
        for guest in map(self.guests.get, self.nodes):
            assert not re.findall(r".*(?:Traceback|Watchdog timeout).*", guest.log.read_text(errors="replace"))

    def tidy(self):
        """End all jobs. Every node must then come back by itself, with nothing of them left."""
        self.controller.run("scancel --user=user1")
        self.wait_idle()
        for node in self.nodes:
            with contextlib.suppress(SlurmPowerError):
                self.until(f"{node} to be clean", lambda node=node: not self.remains(node), 120)
            assert not self.remains(node), node
        self.since = time.time()
