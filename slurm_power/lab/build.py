"""Writes a new lab's folder: its ports, emulated hardware, configs, keys and hooks."""

import contextlib
import math
import os
import random
import secrets
import shutil
import socket
import tempfile
import uuid
from pathlib import Path

from msgspec.structs import replace

from slurm_power.config.load import load_config
from slurm_power.errors import SlurmPowerError
from slurm_power.files import make_folder, write_atomically
from slurm_power.lab import configs, network, redfish
from slurm_power.lab.gpu_board import LIBRARY, GpuBoard
from slurm_power.lab.layout import BACKUP_ADDRESS, BACKUP_HOST, FOLDERS, Lab, LabSpec
from slurm_power.setup import hooks
from slurm_power.setup.files import PlannedFile, build_library, write_files
from slurm_power.setup.layout import InstallLayout
from slurm_power.setup.slurm_files import job_submit_script
from slurm_power.slurm.client import Slurm
from slurm_power.wire.key import create_key

# Below the kernel's range for outgoing connections, which could take a port before its daemon does.
_PORTS, _PORT_BLOCK = range(10_000, 32_000), 32
_MAX_SOCKET_FOLDER_BYTES = 70  # A socket's path may have only 107 bytes.
_SOURCES = Path(__file__).parent
_SHORT_RUN_PREFIX = "slurm-power-lab-"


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
    for taken in filter(os.path.lexists, (lab.folder / name for name in FOLDERS)):
        if not lab.spec_file.path.exists():
            raise SlurmPowerError(f"{lab.folder} is not a lab's, yet holds {taken.name}/; change SLURM_POWER_LAB")
        shutil.rmtree(taken)
    run_dir = lab.folder / "run"
    if len(os.fsencode(run_dir)) > _MAX_SOCKET_FOLDER_BYTES:
        run_dir = Path(tempfile.mkdtemp(prefix=_SHORT_RUN_PREFIX, dir="/tmp"))
    port_names = [*configs.PORT_NAMES, *configs.METRICS_PORT_NAMES.values(), "web", "bmc", "black-hole"]
    ports = _free_ports([*port_names, *spec.node_names], claims)
    build_hardware(lab, replace(spec, ports=ports, run_dir=str(run_dir)))
    build_library(_SOURCES / "loopback.c", lab.folder / "lib/loopback.so", "-ldl")
    network.build_network(lab)
    for folder in (lab.etc, lab.folder / "state/slurmctld", *(run_dir / f"spool-{node}" for node in spec.node_names)):
        make_folder(folder)

    _write(lab.slurm_conf, configs.slurm_conf(lab))
    _write(lab.etc / "gres.conf", "".join(line for node in spec.node_names for line in configs.gres_lines(lab, node)))
    _write(lab.etc / "task-prolog", configs.task_prolog(lab), 0o755)
    _write(lab.etc / "reboot", configs.reboot_program(lab), 0o755)
    _write(lab.config_path, configs.slurm_power_config(lab))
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

    config, layout = load_config(lab.config_path), InstallLayout(config=lab.config_path, lib=lab.etc / "slurm-power")
    plugin = PlannedFile(layout.lib / hooks.PLUGIN, hooks.compile_plugin(), 0o755)
    write_files([plugin, hooks.filter_item(config, layout.lib), *hooks.launchers(config, layout)])
    write_files([PlannedFile(lab.etc / "job_submit.lua", job_submit_script(layout.lib))])
    _write(lab.etc / "plugstack.conf", f"optional {plugin.path} run_dir={config.paths.run}\n")
