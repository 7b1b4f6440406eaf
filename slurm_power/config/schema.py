"""The schema of slurm-power.toml. docs/configuration.md is generated from the docstrings and descriptions here."""

import socket
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, IPvAnyAddress, field_validator, model_validator

from slurm_power.config.caps import Caps
from slurm_power.config.checks import Checks
from slurm_power.config.fence import Fence
from slurm_power.config.kernel_log import KernelLogPolicy
from slurm_power.config.metrics import Metrics
from slurm_power.config.notify import Targets
from slurm_power.config.power import Device, Dimmer, Hardware
from slurm_power.config.safe_caps import SafeCap, safe_caps
from slurm_power.config.tree import PowerTree
from slurm_power.config.types import (
    AbsolutePath,
    CaseBlind,
    Count,
    Hosts,
    HostSet,
    Listed,
    Mode,
    ModeName,
    Names,
    Part,
    PartName,
    PolicyName,
    Port,
    PositiveCount,
    Seconds,
    Section,
)
from slurm_power.config.watchdog import Watchdog
from slurm_power.slurm.backend import Backend, BackendName, connect
from slurm_power.slurm.commands import Slurm
from slurm_power.slurm.comments import CommentField

CONFIG_VERSION = 1
_THIS_HOST = frozenset({"localhost", "127.0.0.1"})


class Override(Section):
    """Another mode for some parts, partitions or nodes. All its keys must match; the last match wins."""

    mode: Mode = Field(description="`off`, `observe` or `enforce`.")
    parts: Annotated[tuple[Part, ...], Listed, Field(min_length=1)] | None = Field(
        None, description="Any of `caps`, `dimmer`, `watchdog` and `prioritizer`."
    )
    partitions: Names | None = Field(None, description="The job's partition; for the watchdog, the node's.")
    nodes: HostSet | None = Field(None, description="A hostlist. The filter and the prioritizer ignore these.")

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if not (self.parts or self.partitions or self.nodes):
            raise ValueError("the override selects nothing; give it parts, partitions or nodes")
        return self

    def matches(self, part: PartName, node: str | None, partitions: Collection[str]) -> bool:
        return (
            (not self.parts or part in self.parts)
            and (not self.nodes or node in self.nodes)
            and (not self.partitions or any(name in self.partitions for name in partitions))
        )


class Controller(Section):
    """Where the daemons run."""

    hosts: Hosts = Field(
        ("localhost",), description="The first runs every daemon; each later one, a standby of all but the recorder."
    )
    listen: IPvAnyAddress | None = Field(
        None, description="The address to listen on. Unset: loopback if `hosts` is `localhost`, else all."
    )
    dimmerd_port: Port = Field(6831, description="Agents to dimmerd.")
    watchdog_port: Port = Field(6832, description="Agents to the watchdog.")
    recorder_port: Port = Field(6833, description="Agents and daemons to the recorder.")
    query_port: Port = Field(6834, description="People to the recorder: `status`, `job`, `events`.")
    curtail_port: Port = Field(6835, description="People to dimmerd: `curtail`.")
    control_port: Port = Field(6836, description="People to the watchdog: `node`, `release`, `pause`.")

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        ports = [value for key, value in self if key.endswith("_port")]
        if len(set(ports)) < len(ports):
            raise ValueError(f"port {max(ports, key=ports.count)} is used twice; change one")
        return self

    @property
    def listen_address(self) -> str:
        if self.listen:
            return str(self.listen)
        return "127.0.0.1" if set(self.hosts) <= _THIS_HOST else "*"


class Paths(Section):
    """Files on every host."""

    key: AbsolutePath = Field(Path("/etc/slurm/slurm-power.key"), description="The cluster key; root only.")
    state: AbsolutePath = Field(Path("/var/lib/slurm-power"), description="What must outlive a reboot.")
    run: AbsolutePath = Field(Path("/run/slurm-power"), description="Sockets, locks and the jobs' claims.")
    shared: AbsolutePath | None = Field(
        None, description="A folder that all controllers mount, for what must survive a takeover. Unset: `state`."
    )

    @property
    def shared_dir(self) -> Path:
        return self.shared or self.state


class SlurmAccess(Section):
    """How to reach Slurm."""

    conf: AbsolutePath | None = Field(None, description="slurm.conf. Unset: `SLURM_CONF`, else Slurm's usual.")
    bin: AbsolutePath | None = Field(None, description="The folder of Slurm's commands. Unset: `PATH`.")
    munge_socket: AbsolutePath | None = Field(None, description="As `AuthInfo=socket=` in slurm.conf.")
    timeout_s: Seconds = Field(10, description="How long one Slurm command may take.")
    backend: Annotated[BackendName, CaseBlind] = Field(
        "commands", description="How the daemons call Slurm: `commands`, or [`pyslurm`](pyslurm.md)."
    )

    def client(self) -> Backend:
        return connect(self.backend, self.conf, self.bin, self.timeout_s)

    def commands(self) -> Slurm:
        """For what must work whichever back end is chosen."""
        return Slurm(self.conf, self.bin, self.timeout_s)


class Agent(Section):
    """The agent and the hooks. In its paths, `%n` stands for the node's name."""

    interval_s: Seconds = Field(1, description="Time between checks of every GPU's limit and health.")
    usage_interval_s: Seconds = Field(30, description="Time between signs of life, and reports of a job's energy.")
    sweep_interval_s: Seconds = Field(60, description="Time between searches for jobs that missed the epilog.")
    nvml_timeout_s: Seconds = Field(
        3, description="How long a caller waits for NVML. A call that takes longer is left to finish."
    )
    nvml_library: AbsolutePath | None = Field(None, description="libnvidia-ml.so.1, if the loader misses it.")
    kernel_log: AbsolutePath = Field(Path("/dev/kmsg"), description="The kernel log, or a file that grows.")
    boot_id_file: AbsolutePath = Field(
        Path("/proc/sys/kernel/random/boot_id"), description="A file whose content changes with each boot."
    )


class Prioritizer(Section):
    """The order of the pending queue."""

    policy: Annotated[PolicyName, CaseBlind] = Field(
        "balanced", description="`balanced`, `hps`, `pbs`, `sbs`, or one of their baselines."
    )
    interval_s: Seconds = Field(10, description="Time between passes over the queue.")
    strength: PositiveCount = Field(10_000, description="The highest site factor; compare your `PriorityWeight*`.")
    predict: bool = Field(True, description="Rank by run times predicted from finished jobs; else by time limits.")
    max_updates: PositiveCount = Field(2000, description="The most jobs that one pass updates.")


class Recorder(Section):
    """The history, and the jobs' summaries in `sacct`."""

    keep_days: PositiveCount = Field(400, description="Older events and job records are deleted.")
    keep_power_days: PositiveCount = Field(
        35, description="The same for the devices' minutes, which `headroom` reads. They are also cut to 512 MB."
    )
    keep_gb: PositiveCount = Field(20, description="Past this size, the oldest events and job records go early.")
    sacct_summary: Annotated[Literal["enforce", "always", "never"], CaseBlind] = Field(
        "enforce", description="Which jobs get a line in `sacct`: those run in `enforce` mode, `always` or `never`."
    )
    sacct_field: CommentField = Field(
        "AdminComment", description="Or `SystemComment`, which also takes the line where the other is not plain text."
    )
    sacct_delay_s: Seconds = Field(120, description="Time after a job's end, for other tools to write first.")
    sacct_per_minute: PositiveCount = Field(120, description="The most summaries in a minute.")


class Config(Section):
    """The whole cluster."""

    version: Count = Field(CONFIG_VERSION, description="The version of this file's format.")
    mode: Mode = Field("observe", description="`off`, `observe` or `enforce`. `off` outranks every override.")
    include: str | tuple[str, ...] = Field(
        (), description="A file, or a list of files, with [more of the power tree](power-tree.md#a-generated-tree)."
    )
    override: tuple[Override, ...] = ()
    controller: Controller = Controller()
    paths: Paths = Paths()
    slurm: SlurmAccess = SlurmAccess()
    caps: Caps = Caps()
    agent: Agent = Agent()
    dimmer: Dimmer = Dimmer()
    device: tuple[Device, ...] = ()
    hardware: tuple[Hardware, ...] = ()
    watchdog: Watchdog = Watchdog()
    fence: tuple[Fence, ...] = ()
    checks: Checks = Checks()
    kernel_log: KernelLogPolicy = KernelLogPolicy()
    prioritizer: Prioritizer = Prioritizer()
    recorder: Recorder = Recorder()
    metrics: Metrics = Metrics()
    notify: Targets = ()

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != CONFIG_VERSION:
            raise ValueError(f"this slurm-power reads version {CONFIG_VERSION}, not {version}; upgrade it")
        return version

    def mode_of(self, part: PartName, node: str | None = None, partitions: Collection[str] = ()) -> ModeName:
        if self.mode == "off":
            return "off"
        matching = (o.mode for o in reversed(self.override) if o.matches(part, node, partitions))
        return next(matching, self.mode)

    def possible_modes(self, part: PartName, node: str) -> set[ModeName]:
        """The modes that a part may have on a node. Only Slurm knows which partitions the node is in."""
        cases = [(), *(override.partitions for override in self.override if override.partitions)]
        return {self.mode_of(part, node, partitions) for partitions in cases}

    def always_dims(self, node: str) -> bool:
        """Whether dimmerd's leases are enforced on the node, whichever partition its job is in."""
        return self.possible_modes("dimmer", node) == {"enforce"}

    def ever_acts(self, part: PartName) -> bool:
        """False only if the part is off everywhere."""
        modes = [self.mode_of(part), *(o.mode for o in self.override if part in (o.parts or [part]))]
        return self.mode != "off" and set(modes) != {"off"}

    def enforces_anywhere(self) -> bool:
        return self.mode != "off" and "enforce" in (self.mode, *(override.mode for override in self.override))

    def fence_of(self, node: str) -> Fence | None:
        """A controller has none, whatever the tables say: its loss would stop far more than its own jobs."""
        hosts = (socket.gethostname() if host in _THIS_HOST else host for host in self.controller.hosts)
        if any(is_same_host(node, host) for host in hosts):
            return None
        return self._fences_by_node.get(node)

    @cached_property
    def _fences_by_node(self) -> dict[str, Fence]:
        return {node: fence for fence in self.fence for node in fence.nodes}

    @cached_property
    def tree(self) -> PowerTree:
        return PowerTree(self.device, self.hardware)

    def safe_caps(
        self, curtailed_w: Mapping[str, float] | None = None, nodes: Iterable[str] | None = None
    ) -> dict[str, SafeCap]:
        """For the given nodes of the tree, or all. `curtailed_w` replaces the budgets of the devices that it names."""
        return safe_caps(
            self.tree,
            self.tree.feeds if nodes is None else (node for node in nodes if node in self.tree.feeds),
            lambda rating: rating.budget_w(curtailed_w or {}) * self.dimmer.trigger_percent / 100,
            self.always_dims,
        )

    def safe_caps_w(
        self, curtailed_w: Mapping[str, float] | None = None, nodes: Iterable[str] | None = None
    ) -> dict[str, int]:
        return {node: cap.cap_w for node, cap in self.safe_caps(curtailed_w, nodes).items()}


def is_same_host(one: str, other: str) -> bool:
    """Either name may have the domain. An address is compared whole."""
    first, other_first = (name.lower().split(".")[0] for name in (one, other))
    return one == other or (first == other_first and not first.isdigit())


def for_node(path: Path, node: str) -> Path:
    """Put the node's name in the place of `%n`."""
    return Path(str(path).replace("%n", node))
