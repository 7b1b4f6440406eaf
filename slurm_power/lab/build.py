"""Writes a new lab's folder: its ports, emulated hardware, configs, keys and hooks.

The configs are templates, so that they keep their comments and layout for the people and tests that edit them.
"""

import contextlib
import json
import math
import os
import pwd
import random
import re
import secrets
import shlex
import shutil
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically
from slurm_power.lab import layout, redfish
from slurm_power.lab.gpu_board import LIBRARY, GpuBoard
from slurm_power.lab.layout import (
    ADDRESS_VARIABLE,
    BACKUP_ADDRESS,
    BACKUP_HOST,
    GPU_MAX_W,
    NODE_NETWORK,
    Lab,
    LabSpec,
    find,
)
from slurm_power.setup import hooks
from slurm_power.setup.files import PlannedFile, build_library, write_files
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.slurm_files import job_submit_script
from slurm_power.slurm import hostlist
from slurm_power.slurm.client import Slurm
from slurm_power.wire.key import create_key

SHARDS_PER_GPU = 2
PORT_NAMES = ("slurmctld", "meters", "dimmerd", "watchdog", "recorder", "query", "curtail", "control")
METRICS_PORT_NAMES = {daemon: f"metrics:{daemon}" for daemon in layout.DAEMONS}
# Below the kernel's range for outgoing connections, which could take a port before its daemon does.
_PORTS, _PORT_BLOCK = range(10_000, 32_000), 32
_MAX_SOCKET_FOLDER_BYTES = 70  # A socket's path may have only 107 bytes.
_SOURCES = Path(__file__).parent
_SHORT_RUN_PREFIX = "slurm-power-lab-"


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


def _gres_lines(lab: Lab, node: str) -> Iterator[str]:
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
    library, prefix = library_path(lab), str(layout.NODE_NETWORK).removesuffix("0")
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
    max_draw_w = len(lab.spec.panels[panel]) * (lab.spec.gpus * GPU_MAX_W + layout.NODE_OVERHEAD_W)
    return math.ceil(max_draw_w / 0.97 / 10) * 10


def _optional_tables(lab: Lab) -> Iterator[str]:
    spec = lab.spec
    if spec.has_tree:
        yield f"""
[[hardware]]
nodes = "{hostlist.fold(spec.node_names)}"
gpus = {spec.gpus}
gpu_max = "{GPU_MAX_W}W"
overhead = "{layout.NODE_OVERHEAD_W}W"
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
    _write(lab.backup_slurm_conf, conf)
    config = re.sub("(?m)^listen = .*", f'listen = "{BACKUP_ADDRESS}"', lab.config_path.read_text())
    _write(lab.backup_config_path, re.sub('(?m)^((?:state|run) = ".*)"', r'\1-backup"', config))


def _free_ports(names: list[str], claims: contextlib.ExitStack) -> dict[str, int]:
    """Give each name a port, from consecutive blocks that are entirely free.

    A lab that is still starting has not bound its ports, so each block is claimed by an abstract socket's name, which
    the kernel frees however its holder ends.
    """
    size = math.ceil(len(names) / _PORT_BLOCK) * _PORT_BLOCK
    block_starts = _PORTS[:-size:_PORT_BLOCK]
    for first in random.SystemRandom().sample(block_starts, len(block_starts)):
        with contextlib.suppress(OSError):
            for port in range(first, first + size):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            for block in range(first, first + size, _PORT_BLOCK):
                claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0slurm-power-lab-ports-{block}")
            return {name: port for port, name in enumerate(names, start=first)}
    raise SlurmPowerError("there are not enough free ports on 127.0.0.1; check that loopback is up")


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    write_atomically(path, text.encode(), mode=mode)


def new_boot_id(lab: Lab, node: str) -> None:
    _write(lab.node_dir(node) / "boot_id", f"{uuid.uuid4()}\n")


def remove_run_dir(lab: Lab) -> None:
    if lab.run_dir == lab.folder / "run" or lab.run_dir.name.startswith(_SHORT_RUN_PREFIX):
        shutil.rmtree(lab.run_dir, ignore_errors=True)


def build_hardware(lab: Lab, spec: LabSpec) -> None:
    lab.spec = spec
    if not lab.spec_file.save(spec):
        raise SlurmPowerError(f"cannot write in {lab.folder}; set SLURM_POWER_LAB to another folder")
    lab.spec_file.path.chmod(0o644)
    for folder in (lab.logs, lab.folder / "lib", lab.folder / "state", lab.run_dir):
        make_folder(folder).chmod(0o755)
    make_folder(lab.folder / "train", 0o1777)
    build_library(_SOURCES / "nvml.c", lab.folder / "lib" / LIBRARY, f"-Wl,-soname,{LIBRARY}", "-ldl")
    for node in spec.node_names:
        folder, is_split = lab.node_dir(node), spec.gres_layout(node) == "mig"
        GpuBoard.create(folder, lab.folder / "lib" / LIBRARY, spec.minors, first_is_split=is_split)
        for name in (*(f"nvidia{minor}" for minor in spec.minors), "nvidia-cap0", "nvidia-cap1"):
            (make_folder(folder / "dev") / name).symlink_to(os.devnull)  # Slurm numbers only files that are devices.
        _write(folder / "kernel.log", "")
        new_boot_id(lab, node)


def build(lab: Lab, spec: LabSpec, claims: contextlib.ExitStack) -> None:
    """Write everything that the lab needs to start. No other lab takes its ports until `claims` is closed."""
    for taken in filter(os.path.lexists, (lab.folder / name for name in layout.FOLDERS)):
        if not lab.spec_file.path.exists():
            raise SlurmPowerError(f"{lab.folder} is not a lab's, yet holds {taken.name}/; change SLURM_POWER_LAB")
        shutil.rmtree(taken)
    run_dir = lab.folder / "run"
    if len(os.fsencode(run_dir)) > _MAX_SOCKET_FOLDER_BYTES:
        run_dir = Path(tempfile.mkdtemp(prefix=_SHORT_RUN_PREFIX, dir="/tmp"))
    port_names = [*PORT_NAMES, *METRICS_PORT_NAMES.values(), "web", "bmc", "black-hole"]
    ports = _free_ports([*port_names, *spec.node_names], claims)
    build_hardware(lab, replace(spec, ports=ports, run_dir=str(run_dir)))
    build_library(_SOURCES / "loopback.c", lab.folder / "lib/loopback.so", "-ldl")
    build_network(lab)
    for folder in (lab.etc, lab.folder / "state/slurmctld", *(run_dir / f"spool-{node}" for node in spec.node_names)):
        make_folder(folder)

    _write(lab.slurm_conf, slurm_conf(lab))
    _write(lab.etc / "gres.conf", "".join(line for node in spec.node_names for line in _gres_lines(lab, node)))
    _write(lab.etc / "task-prolog", task_prolog(lab), 0o755)
    _write(lab.etc / "reboot", reboot_program(lab), 0o755)
    _write(lab.config_path, slurm_power_config(lab))
    if spec.has_fence:
        _write(redfish.password_path(lab), f"{secrets.token_urlsafe()}\n", 0o600)
    if spec.has_backup:
        make_folder(lab.shared_dir, 0o700)
        defines = (f'-DADDRESS="{BACKUP_ADDRESS}"', f'-DHOST_NAME="{BACKUP_HOST}"')
        build_library(_SOURCES / "loopback.c", lab.folder / "lib/backup.so", *defines, "-ldl")
    write_atomically(lab.etc / "munge.key", os.urandom(128))
    create_key(lab.etc / "slurm-power.key")
    if Slurm(lab.slurm_conf).version() >= (24, 5):
        _write(lab.etc / "cgroup.conf", "CgroupPlugin=disabled\n")

    config, lib = load_config(lab.config_path), lab.etc / "slurm-power"
    plugin = PlannedFile(lib / hooks.PLUGIN, hooks.compile_plugin(), 0o755)
    write_files([plugin, hooks.filter_item(config, lib), *hooks.launchers(config, InstallLayout(lab.config_path, lib))])
    _write(lab.etc / "job_submit.lua", job_submit_script(lib).decode())
    _write(lab.etc / "plugstack.conf", f"optional {plugin.path} run_dir={config.paths.run}\n")


_HOSTS = 256


def library_path(lab: Lab) -> Path:
    return lab.folder / "lib/network.so"


def build_network(lab: Lab) -> None:
    write_atomically(lab.links_path, bytes(_HOSTS), mode=0o644)
    defines = (
        f"-DLINKS={json.dumps(str(lab.links_path), ensure_ascii=False)}",
        f"-DNODE_NETWORK={int(NODE_NETWORK)}u",
        f"-DBLACK_HOLE_PORT={lab.spec.ports['black-hole']}",
    )
    build_library(Path(__file__).with_name("network.c"), library_path(lab), *defines, "-ldl")
