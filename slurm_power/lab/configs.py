"""The text of a lab's config files. They are templates, so that they keep their comments for those who edit them."""

import math
import os
import pwd
import re
import shlex
import socket
import sys
from collections.abc import Iterator

from slurm_power.files import write_atomically
from slurm_power.lab import layout, network, redfish
from slurm_power.lab.gpu_board import LIBRARY
from slurm_power.lab.layout import ADDRESS_VARIABLE, BACKUP_ADDRESS, BACKUP_HOST, GPU_MAX_W, NODE_OVERHEAD_W, Lab
from slurm_power.lab.machine import find
from slurm_power.slurm import hostlist

SHARDS_PER_GPU = 2
PORT_NAMES = ("slurmctld", "meters", "dimmerd", "watchdog", "recorder", "query", "curtail", "control")
METRICS_PORT_NAMES = {daemon: f"metrics:{daemon}" for daemon in layout.DAEMONS}


def _node_line(lab: Lab, node: str) -> str:
    spec = lab.spec
    gres = f"gpu:{len(spec.slurm_order(node))}"
    if spec.gres_layout(node) == "shard":
        gres += f",shard:{SHARDS_PER_GPU * spec.gpus}"
    return (
        f"NodeName={node} NodeHostname=localhost NodeAddr={spec.address(node)} Port={spec.ports[node]} "
        f"Sockets=1 CoresPerSocket=32 ThreadsPerCore=1 RealMemory=256000 Gres={gres}"
    )


def slurm_conf(lab: Lab) -> str:
    spec, folder, user = lab.spec, lab.folder, pwd.getpwuid(os.geteuid()).pw_name
    nodes = "\n".join(_node_line(lab, node) for node in spec.node_names)
    controllers = "SlurmctldHost=localhost(127.0.0.1)"
    if spec.has_backup:  # The first goes by this machine's name, since the backup would take `localhost` for itself.
        controllers = f"""\
SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
SlurmctldHost={BACKUP_HOST}({BACKUP_ADDRESS})
SlurmctldTimeout=8
DebugFlags=NO_CONF_HASH"""
    return f"""\
ClusterName=lab
{controllers}
SlurmctldPort={spec.ports["slurmctld"]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={lab.run_dir}/munge.sock
StateSaveLocation={folder}/state/slurmctld
SlurmdSpoolDir={lab.run_dir}/spool-%n
SlurmctldPidFile={lab.run_dir}/slurmctld.pid
SlurmdPidFile={lab.run_dir}/slurmd-%n.pid
SlurmctldLogFile={lab.logs}/slurmctld.log
SlurmdLogFile={lab.logs}/slurmd-%n.log
MailProg=/bin/true

# Several slurmds on one machine, with no cgroups and no need for root.
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
TaskProlog={lab.etc}/task-prolog
RebootProgram={lab.etc}/reboot
ReturnToService=2

# Slurm's timeouts keep their defaults. Only its pause before looking at a new job is gone.
SchedulerParameters=batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu,shard
PriorityType=priority/multifactor
JobFileAppend=1
FirstJobId={spec.first_job_id}

# slurm-power
Prolog={lab.etc}/slurm-power/prolog
Epilog={lab.etc}/slurm-power/epilog
PrologFlags=Alloc
JobSubmitPlugins=lua

{nodes}
PartitionName=gpu Nodes={hostlist.fold(spec.node_names)} Default=YES MaxTime=INFINITE State=UP
"""


def gres_lines(lab: Lab, node: str) -> Iterator[str]:
    spec, dev, gres_layout = lab.spec, lab.node_dir(node) / "dev", lab.spec.gres_layout(node)
    if gres_layout in ("minor", "shard"):
        yield f"NodeName={node} Name=gpu File={dev}/nvidia[0-{spec.gpus - 1}]\n"
    else:
        for position, index in enumerate(spec.slurm_order(node)):
            file = f"{dev}/nvidia{spec.minors[index]}"
            if gres_layout == "mig" and index == 0:
                yield f"NodeName={node} Name=gpu MultipleFiles={file},{dev}/nvidia-cap{position}\n"
            else:
                yield f"NodeName={node} Name=gpu File={file}\n"
    if gres_layout == "shard":
        yield f"NodeName={node} Name=shard Count={SHARDS_PER_GPU * spec.gpus}\n"


def task_prolog(lab: Lab) -> str:
    library, prefix = network.library_path(lab), str(layout.NODE_NETWORK).removesuffix("0")
    return f"""\
#!/bin/sh
# So that a job's own pynvml finds its node's emulated GPUs.
echo "export LD_LIBRARY_PATH={lab.folder}/nodes/$SLURMD_NODENAME${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
# So that the job is cut off with its node.
echo "export {ADDRESS_VARIABLE}={prefix}${{SLURMD_NODENAME#n}}"
case "$LD_PRELOAD" in *{library}*) ;; *) echo "export LD_PRELOAD={library}${{LD_PRELOAD:+ $LD_PRELOAD}}" ;; esac
"""


def reboot_program(lab: Lab) -> str:
    command = shlex.join(["env", f"SLURM_POWER_LAB={lab.folder}", sys.executable, "-P", "-m", "slurm_power"])
    return f"""\
#!/bin/sh
# Each slurmd runs in its node's folder. This leaves the node, whose processes are about to be killed.
node=$(basename "$(pwd)")
cd / && unset {ADDRESS_VARIABLE}
exec setsid --fork {command} lab fault "$node" reboot
"""


def budget_w(lab: Lab, panel: str) -> int:
    """Just enough for every GPU to run at its maximum below the 97% trigger."""
    max_draw_w = len(lab.spec.panels[panel]) * (lab.spec.gpus * GPU_MAX_W + NODE_OVERHEAD_W)
    return math.ceil(max_draw_w / 0.97 / 10) * 10


def _optional_tables(lab: Lab) -> Iterator[str]:
    spec = lab.spec
    if spec.has_tree:
        yield f"""
[[hardware]]
nodes = "{hostlist.fold(spec.node_names)}"
gpus = {spec.gpus}
gpu_max = "{GPU_MAX_W}W"
overhead = "{NODE_OVERHEAD_W}W"
"""
        for panel, nodes in spec.panels.items():
            yield f"""
[[device]]
name = "{panel}"
budget = "{budget_w(lab, panel)}W"
nodes = "{hostlist.fold(nodes)}"
meter = {{ type = "redfish", url = "http://127.0.0.1:{spec.ports["meters"]}{redfish.METER_PATH.format(panel)}" }}
"""
    if spec.has_fence:
        yield f"""
[[fence]]
type = "redfish"
nodes = "{hostlist.fold(spec.node_names)}"
url = "http://127.0.0.1:{spec.ports["bmc"]}{redfish.SYSTEMS}/%n"
username = "{redfish.USERNAME}"
password_file = "{redfish.password_path(lab)}"
"""


def slurm_power_config(lab: Lab) -> str:
    spec, folder = lab.spec, lab.folder
    ports = "\n".join(f"{name}_port = {spec.ports[name]}" for name in PORT_NAMES[2:])
    metrics_ports = "\n".join(f"{daemon}_port = {spec.ports[name]}" for daemon, name in METRICS_PORT_NAMES.items())
    hosts, paths = 'hosts = "127.0.0.1"', "[paths]"
    if spec.has_backup:
        hosts = f'hosts = "127.0.0.1,{BACKUP_ADDRESS}"\nlisten = "127.0.0.1"'
        paths += f'\nshared = "{lab.shared_dir}"'
    return f"""\
# The lab follows edits to this file within a second or two.
version = 1
mode = "{spec.mode}"

[controller]
{hosts}
{ports}

[metrics]
listen = "127.0.0.1"
{metrics_ports}
agent_file = true

{paths}
key = "{lab.etc}/slurm-power.key"
state = "{folder}/state/slurm-power"
run = "{lab.run_dir}/slurm-power"

[slurm]
conf = "{lab.slurm_conf}"
bin = "{os.path.dirname(find("scontrol") or "")}"
munge_socket = "{lab.run_dir}/munge.sock"

[caps]
min = "{layout.GPU_MIN_W}W"
max = "{GPU_MAX_W}W"
max_tier = "critical"

[agent]
nvml_library = "{folder}/nodes/%n/{LIBRARY}"
kernel_log = "{folder}/nodes/%n/kernel.log"
boot_id_file = "{folder}/nodes/%n/boot_id"
usage_interval_s = 1
sweep_interval_s = 5

# Quicker than the defaults, so that there is something to watch.
[dimmer]
interval_s = 1
raise_w_per_s = 50

[watchdog]
probation_s = 3

[prioritizer]
interval_s = 1

[checks.timing]
interval_s = 2
confirm_s = 3
hang_s = 30
settle_s = 3

[checks.gpu]
reset_command = ["{sys.executable}", "-P", "-m", "slurm_power.lab.reset", "{folder}/nodes/%n", "%u"]
reset_stops = []

[checks.infiniband]
sysfs = "{folder}/nodes/%n/infiniband"

[checks.storage]
mounts = ["{folder}/nodes/%n/scratch"]
{"".join(_optional_tables(lab))}"""


def write_backup_configs(lab: Lab) -> None:
    """Copy the current configs for the backup controller, which has its own address, logs and folders."""
    conf = re.sub(r"(?m)^(Slurmctld\w+File=.*)\.", r"\1-backup.", lab.slurm_conf.read_text())
    write_atomically(lab.backup_slurm_conf, conf.encode(), mode=0o644)
    config = re.sub("(?m)^listen = .*", f'listen = "{BACKUP_ADDRESS}"', lab.config_path.read_text())
    config = re.sub('(?m)^((?:state|run) = ".*)"', r'\1-backup"', config)
    write_atomically(lab.backup_config_path, config.encode(), mode=0o644)
