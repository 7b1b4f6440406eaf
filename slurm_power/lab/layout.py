"""What a lab is made of, what it needs of this machine, and where it keeps its files."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from functools import cached_property
from ipaddress import IPv4Address
from pathlib import Path

from msgspec import Struct

from slurm_power.config.location import DEFAULT_PATH
from slurm_power.errors import SlurmPowerError
from slurm_power.files import StateFile
from slurm_power.slurm.client import find_conf
from slurm_power.text import quoted

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "scontrol")
_HEADER = "slurm/spank.h"


def search_path() -> str:
    """The lab's PATH: our own folder first, so that jobs find `slurm-power`, and /usr/sbin for Slurm's daemons."""
    folders = [str(Path(sys.executable).parent), *os.environ.get("PATH", os.defpath).split(":"), "/usr/sbin"]
    return ":".join(dict.fromkeys(filter(None, folders)))


def typed_command() -> str:
    """What the user must type to run us. After `make demo`, we are in a folder that is not on their PATH."""
    ours = Path(sys.executable).with_name("slurm-power")
    return "slurm-power" if shutil.which("slurm-power") or not ours.exists() else shlex.quote(str(ours))


def find(program: str) -> str | None:
    return shutil.which(program, path=search_path())


class MachineError(SlurmPowerError):
    """This machine cannot run a lab."""


def _has_header(compiler: list[str]) -> bool:
    argv = [*compiler, *shlex.split(os.environ.get("CFLAGS", "")), "-E", "-"]
    source, environment = f"#include <{_HEADER}>".encode(), os.environ | {"PATH": search_path()}
    return not subprocess.run(argv, input=source, env=environment, capture_output=True).returncode


def check_machine() -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    missing = [program for program in (*_PROGRAMS, compiler[0]) if not find(program)]
    if not missing and not _has_header(compiler):
        missing = [f"{_HEADER} (CFLAGS=-I/its/folder finds one that is elsewhere)"]
    if missing:
        raise MachineError(
            f"the lab runs a real Slurm, and this machine lacks {', '.join(missing)}. It needs Linux, Slurm 22.05 "
            "or later with its headers, MUNGE and a C compiler. On Debian or Ubuntu, `slurm-power demo --install` "
            "installs them: slurmctld slurmd slurm-client libslurm-dev munge gcc libc6-dev"
        )


def install_packages() -> None:
    script = Path(__file__).with_name("install-packages.sh")
    if subprocess.run(["/bin/sh", script], env=os.environ | {"PYTHON": sys.executable}).returncode:
        raise MachineError("the lab's packages are not installed; see above")


MAX_NODES = 32
MAX_GPUS = 16
GPU_MIN_W, GPU_MAX_W, GPU_IDLE_W = 200, 700, 70
NODE_DRAW_W = 200  # apart from its GPUs
NODE_OVERHEAD_W = 300  # what the config declares; as on a real nameplate, it is more than the node draws
GRES_LAYOUTS = ("pci", "minor", "shard", "mig")
DAEMONS = ("recorder", "dimmerd", "watchdog", "prioritizer")
# A second controller on the same machine, whose processes are told that they have this name and address.
BACKUP_HOST, BACKUP_ADDRESS = "lab-backup", "127.0.0.2"
BACKUP_SERVICES = ("slurmctld-backup", "watchdog-backup", "prioritizer-backup")
# Node N has the address NODE_NETWORK + N. Its processes carry that address in the variable ADDRESS_VARIABLE.
NODE_NETWORK, ADDRESS_VARIABLE = IPv4Address("127.0.7.0"), "EMULATED_ADDRESS"
FOLDERS = ("etc", "lib", "log", "nodes", "run", "state", "train")


class LabSpec(Struct, kw_only=True):
    """The choices that a lab was started with. It is stored in lab.json."""

    nodes: int = 4
    gpus: int = 4
    mode: str = "enforce"
    gres_layouts: tuple[str, ...] = ("pci",)  # repeated over the nodes
    has_tree: bool = True
    has_fence: bool = True
    has_backup: bool = False
    has_web: bool = False
    first_job_id: int = 1  # Side-by-side labs need distinct ids, since an agent sees every lab's slurmstepds.
    in_containers: bool = False  # one for each host, with the lab's folder shared between them
    ports: dict[str, int] = {}
    run_dir: str = ""

    @property
    def node_names(self) -> list[str]:
        return [f"n{number}" for number in range(1, self.nodes + 1)]

    @property
    def panels(self) -> dict[str, list[str]]:
        names, half = self.node_names, (self.nodes + 1) // 2
        return {panel: nodes for panel, nodes in (("rpp1", names[:half]), ("rpp2", names[half:])) if nodes}

    @property
    def minors(self) -> list[int]:
        """The GPUs' device minor numbers, by NVML index. As on real boards, they do not follow PCI order."""
        return [(index + self.gpus // 2) % self.gpus for index in range(self.gpus)]

    def address(self, node: str) -> str:
        return str(NODE_NETWORK + 1 + self.node_names.index(node))

    def gres_layout(self, node: str) -> str:
        return self.gres_layouts[self.node_names.index(node) % len(self.gres_layouts)]

    def slurm_order(self, node: str) -> list[int]:
        """The NVML index at each position of the node's gres.conf. Under `mig`, GPU 0 is two slices."""
        layout, indices = self.gres_layout(node), list(range(self.gpus))
        if layout == "mig":
            return [0, *indices]
        return indices if layout == "pci" else sorted(indices, key=self.minors.__getitem__)


class Lab:
    """The paths of one lab. Creating this object starts nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = (folder or Path(os.environ.get("SLURM_POWER_LAB") or cache / "slurm-power/lab")).resolve()
        self.etc = self.folder / "etc"
        self.logs = self.folder / "log"
        self.links_path = self.folder / "state/links"  # which nodes are cut off; see network.c
        self.manager_lock = self.folder / "keeper.lock"
        self.backup_slurm_conf = self.etc / "slurm-backup.conf"
        self.backup_config_path = self.etc / "slurm-power-backup.toml"
        self.shared_dir = self.folder / "state/slurmctld/slurm-power"
        self.spec_file = StateFile(self.folder / "lab.json", LabSpec, LabSpec, durable=False)

    @cached_property
    def spec(self) -> LabSpec:
        if not self.spec_file.path.exists():
            raise SlurmPowerError(f"there is no lab in {self.folder}; start one with `slurm-power lab up`")
        return self.spec_file.load()

    @property
    def slurm_conf(self) -> Path:
        return find_conf() if self.spec.in_containers else self.etc / "slurm.conf"

    @property
    def config_path(self) -> Path:
        return DEFAULT_PATH if self.spec.in_containers else self.etc / "slurm-power.toml"

    @property
    def web_url(self) -> str:
        return f"http://127.0.0.1:{self.spec.ports['web']}/"

    def manager_socket(self, service: str = "") -> Path:
        """The socket of the service manager on this service's host. Only in containers is there more than one."""
        node = service.partition(":")[2]
        if self.spec.in_containers and node in self.spec.node_names:
            return self.run_dir / f"keeper-{node}.sock"
        return self.run_dir / "keeper.sock"

    @property
    def run_dir(self) -> Path:
        return Path(self.spec.run_dir)

    @property
    def is_up(self) -> bool:
        """Whether the service manager runs, which holds this lock for as long as it lives. Any user may ask."""
        try:
            with self.manager_lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def require_up(self) -> "Lab":
        if not self.is_up:
            raise SlurmPowerError(f"no lab is up in {self.folder}; start one with `slurm-power lab up`")
        return self

    def require_own(self) -> "Lab":
        if self.spec_file.path.exists() and os.geteuid() not in (0, self.spec_file.path.stat().st_uid):
            raise SlurmPowerError(f"the lab in {self.folder} is another user's; ask its owner, or set SLURM_POWER_LAB")
        return self

    def node_dir(self, node: str) -> Path:
        if node not in self.spec.node_names:
            raise SlurmPowerError(f"{quoted(node)} is not a node of the lab; it has n[1-{self.spec.nodes}]")
        return self.folder / "nodes" / node

    def environment(self) -> dict[str, str]:
        return {
            "SLURM_POWER_LAB": str(self.folder),
            "SLURM_CONF": str(self.slurm_conf),
            "SLURM_POWER_CONF": str(self.config_path),
            "PATH": search_path(),
        }
