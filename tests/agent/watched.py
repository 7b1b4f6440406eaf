"""A real agent on one emulated node, and a real inbox in the watchdog's place."""

import os
import subprocess
import sys

from slurm_power.history.records import Record
from slurm_power.history.spool import Spool
from slurm_power.lab.cluster import wait_for
from slurm_power.lab.gpu_board import LIBRARY
from slurm_power.lab.hardware import apply_fault, repair_hardware
from slurm_power.wire.messages import Finding, HealthMessage, Heartbeat, HeartbeatReply, decode
from slurm_power.wire.spooled_sender import Inbox

CONFIG = """\
mode = "{mode}"
[controller]
hosts = "127.0.0.1"
watchdog_port = {port}
dimmerd_port = {spare[0]}
recorder_port = {spare[1]}
[paths]
run = "{folder}/run"
state = "{folder}/state"
key = "{folder}/key"
[slurm]
bin = "{folder}"
[agent]
nvml_library = "{folder}/%n/{library}"
kernel_log = "{folder}/%n/kernel.log"
boot_id_file = "{folder}/%n/boot_id"
interval_s = {interval_s}
[watchdog]
pulse_s = 0.5
remedies = "{remedies}"
[checks.timing]
{timing}
[checks.infiniband]
sysfs = "{folder}/%n/infiniband"
"""
QUICK = "interval_s = 0.2\nconfirm_s = 0.5\nhang_s = 1\nsettle_s = 0.5"


class Watched:
    def __init__(self, folder, board, key, ports):
        self.folder, self.board, self._ports = folder, board, ports
        self.inbox = Inbox("127.0.0.1", ports[0], key, HealthMessage)
        self.messages = []
        self.baseline, self.revision = {}, 1
        self.order = {}
        self.is_confirming = self.is_replying = True
        self.agent = None
        (folder / "n1/boot_id").write_text("first\n")
        (folder / "n1/kernel.log").write_text("")
        (folder / "slurm.conf").write_text("")
        (folder / "gres.conf").write_text("AutoDetect=nvml")
        self.configure()

    def configure(self, more="", mode="enforce", remedies="reset", timing=QUICK, interval_s=0.2):
        port, *spare = self._ports
        settings = {"mode": mode, "remedies": remedies, "interval_s": interval_s, "timing": timing}
        text = CONFIG.format(folder=self.folder, library=LIBRARY, port=port, spare=spare, **settings)
        (self.folder / "c.toml").write_text(text + more)

    def start(self, **variables):
        argv = [sys.executable, "-m", "slurm_power", "agent", "--node", "n1", "--config", self.folder / "c.toml"]
        with (self.folder / "agent.log").open("ab") as log:
            self.agent = subprocess.Popen(argv, stderr=log, env=os.environ | variables)
        return self

    def kill(self):
        if self.agent:
            self.agent.kill()
            self.agent.wait()
            self.listen()

    def listen(self):
        """One turn of a watchdog that keeps a baseline and does nothing else."""
        envelopes = self.inbox.collect()
        for envelope in envelopes:
            self.messages.append(heartbeat := envelope.message)
            if isinstance(heartbeat, Heartbeat) and self.is_replying:
                if more := {key: n for key, n in (heartbeat.shape or {}).items() if n > self.baseline.get(key, 0)}:
                    self.baseline, self.revision = self.baseline | more, self.revision + 1
                if heartbeat.baseline != str(self.revision) or self.order:
                    reply = HeartbeatReply(baseline=self.baseline, revision=str(self.revision), **self.order)
                    self.inbox.reply(envelope.peer, reply)
        if self.is_confirming:
            self.inbox.confirm(envelopes)

    def until(self, what, probe):
        return wait_for(what, lambda: self.listen() or probe(), 40, 0.02)

    def got(self, kind, since=0, **fields):
        found = [message for message in self.messages[since:] if isinstance(message, kind)]
        return [message for message in found if all(getattr(message, key) == fields[key] for key in fields)]

    def heartbeat(self, where=lambda heartbeat: True, **fields):
        """The next one of that kind."""
        self.listen()
        since = len(self.messages)
        return self.until(
            f"a heartbeat with {fields}", lambda: list(filter(where, self.got(Heartbeat, since, **fields)))
        )[0]

    def well(self):
        return self.heartbeat(is_checked=True, faults=(), shape=None)

    def finding(self, **fields):
        return self.until(f"a finding with {fields}", lambda: self.got(Finding, **fields))[0]

    def serious_codes(self):
        return {finding.code for finding in self.got(Finding) if finding.action != "ignore"}

    def set(self, index, **values):
        with self.board.edit() as state:
            for name, value in values.items():
                setattr(state if index is None else state.gpus[index], name, value)

    def fault(self, kind, index=0):
        with self.board.edit() as state:
            apply_fault(state, kind, state.gpus[index])

    def repair(self):
        with self.board.edit() as state:
            repair_hardware(state)

    def events(self, kind):
        spool = Spool(self.folder / "state/node/n1/spool")
        records = [decode(spool.read(name), Record) for name in spool.names()]
        return [record for record in records if getattr(record, "kind", None) == kind]

    def log(self, line):
        with (self.folder / "n1/kernel.log").open("a") as file:
            print(line, file=file)

    def uuid(self, index):
        return self.board.read()[index].uuid.decode()

    def begin_hook(self, kind, job_id=7, gpus="0"):
        code = f"from slurm_power.agent.hook import main; main({kind!r})"
        environment = {
            "SLURMD_NODENAME": "n1",
            "SLURM_JOB_ID": str(job_id),
            "SLURM_JOB_UID": "1",
            "SLURM_JOB_GPUS": gpus,
            "SPANK__SLURM_SPANK_OPTION_gpupower_gpu_power": "300W",
            "SLURM_CONF": str(self.folder / "slurm.conf"),
        }
        argv = [sys.executable, "-c", code, self.folder / "run", self.folder / "c.toml"]
        return subprocess.Popen(argv, env=environment)

    def hook(self, kind, job_id=7, gpus="0"):
        self.finish(self.begin_hook(kind, job_id, gpus))

    def finish(self, hook):
        self.until("the hook", lambda: hook.poll() is not None)
        assert hook.returncode == 0
