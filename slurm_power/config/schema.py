"""The schema of slurm-power.toml. docs/reference/configuration.md is generated from the descriptions here."""

import socket
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, IPvAnyAddress, field_validator, model_validator

from slurm_power.config.caps import Caps
from slurm_power.config.checks import Checks, KernelLogPolicy
from slurm_power.config.fence import Fence
from slurm_power.config.metrics import Metrics
from slurm_power.config.notify import Targets
from slurm_power.config.power import Device, Dimmer, Hardware
from slurm_power.config.tree import PowerTree, SafeCap, safe_caps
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
from slurm_power.slurm.accounting import CommentField
from slurm_power.slurm.client import BackendName, Slurm

CONFIG_VERSION = 1
_THIS_HOST = frozenset({"localhost", "127.0.0.1"})


class Override(Section):
    """Sets another mode for some parts, partitions or nodes.

    An override applies where all of its keys match. If several apply, the last one is used.
    """

    mode: Mode = Field(description="The mode to use: `off`, `observe` or `enforce`.")
    parts: Annotated[tuple[Part, ...], Listed, Field(min_length=1)] | None = Field(
        None, description="The parts that it applies to: any of `caps`, `dimmer`, `watchdog` and `prioritizer`."
    )
    partitions: Names | None = Field(
        None,
        description="The partitions that it applies to. The watchdog goes by the node's partitions, and the other "
        "parts by the job's.",
    )
    nodes: HostSet | None = Field(
        None,
        description="The nodes that it applies to, as a hostlist. The submit filter and the prioritizer ignore an "
        "override that has this key.",
    )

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
    """The hosts and ports of the daemons."""

    hosts: Hosts = Field(
        ("localhost",),
        description="The hosts that run the daemons. The first runs them all. Each later host runs a standby of every"
        " daemon except the recorder.",
    )
    listen: IPvAnyAddress | None = Field(
        None,
        description="The address that the daemons listen on. The default is loopback if `hosts` is `localhost`, and "
        "otherwise every address.",
    )
    dimmerd_port: Port = Field(6831, description="The port on which dimmerd listens for agents.")
    watchdog_port: Port = Field(6832, description="The port on which the watchdog listens for agents.")
    recorder_port: Port = Field(
        6833, description="The port on which the recorder listens for agents and the other daemons."
    )
    query_port: Port = Field(
        6834, description="The port on which the recorder answers commands such as `status`, `job` and `events`."
    )
    curtail_port: Port = Field(6835, description="The port on which dimmerd answers the `curtail` command.")
    control_port: Port = Field(
        6836, description="The port on which the watchdog answers commands such as `node`, `release` and `pause`."
    )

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
    """Where slurm-power keeps its files on every host."""

    key: AbsolutePath = Field(
        Path("/etc/slurm/slurm-power.key"),
        description="The file with the cluster key. Only root may be able to read it.",
    )
    state: AbsolutePath = Field(
        Path("/var/lib/slurm-power"), description="The folder for the state that must survive a reboot."
    )
    run: AbsolutePath = Field(
        Path("/run/slurm-power"),
        description="The folder for sockets, locks and the record of which job has which GPUs.",
    )
    shared: AbsolutePath | None = Field(
        None,
        description="A folder that all controllers mount, for the state that a standby needs when it takes over. The "
        "default is the `state` folder.",
    )

    @property
    def shared_dir(self) -> Path:
        return self.shared or self.state


class SlurmAccess(Section):
    """How slurm-power reaches Slurm."""

    conf: AbsolutePath | None = Field(
        None, description="The path of slurm.conf. The default is `SLURM_CONF`, or else Slurm's own default."
    )
    bin: AbsolutePath | None = Field(
        None, description="The folder that holds Slurm's commands. By default they are looked up in `PATH`."
    )
    munge_socket: AbsolutePath | None = Field(
        None, description="The path of MUNGE's socket, if slurm.conf sets one with `AuthInfo=socket=`."
    )
    timeout_s: Seconds = Field(10, description="How long one Slurm command may take.")
    backend: Annotated[BackendName, CaseBlind] = Field(
        "commands",
        description="How the daemons call Slurm: by its `commands` or by [`pyslurm`](hosts.md#the-pyslurm-back-end).",
    )

    def client(self, *, may_use_pyslurm: bool = False) -> Slurm:
        """Only the controller's daemons may follow `backend`, since no other host needs to have pyslurm."""
        return Slurm(self.conf, self.bin, self.timeout_s, self.backend if may_use_pyslurm else "commands")


class Agent(Section):
    """The settings of the agent and the hooks on each node. In these paths, `%n` stands for the node's name."""

    interval_s: Seconds = Field(1, description="The time between checks of every GPU's limit and health.")
    usage_interval_s: Seconds = Field(
        30,
        description="The time between reports of each job's energy, and between the messages by which agents and "
        "daemons show the recorder that they are alive.",
    )
    sweep_interval_s: Seconds = Field(
        60, description="The time between searches for jobs that ended without running the epilog."
    )
    nvml_timeout_s: Seconds = Field(
        3, description="How long the agent or a hook waits for NVML. A call that takes longer is left to finish."
    )
    nvml_library: AbsolutePath | None = Field(
        None, description="The path of libnvidia-ml.so.1. It is needed only if the dynamic loader does not find it."
    )
    kernel_log: AbsolutePath = Field(
        Path("/dev/kmsg"),
        description="The kernel log that the agent reads. It may also be an ordinary file that grows.",
    )
    boot_id_file: AbsolutePath = Field(
        Path("/proc/sys/kernel/random/boot_id"),
        description="A file whose content changes with each boot. The agent uses it to notice a reboot.",
    )


class Prioritizer(Section):
    """The settings of the prioritizer, which orders the pending jobs."""

    policy: Annotated[PolicyName, CaseBlind] = Field(
        "balanced",
        description="The policy by which jobs are ordered: `balanced`, `hps`, `pbs` or `sbs`, or one of the baselines"
        " `fifo`, `backfill`, `sjf`, `shortest` and `shortest-gpu`.",
    )
    interval_s: Seconds = Field(10, description="The time between passes over the queue.")
    strength: PositiveCount = Field(
        10_000,
        description="The highest site factor that the prioritizer gives a job. Choose it in relation to the "
        "`PriorityWeight*` values in slurm.conf.",
    )
    predict: bool = Field(
        True,
        description="If true, jobs are ranked by run times that are predicted from finished jobs. If false, they are "
        "ranked by their time limits.",
    )
    max_updates: PositiveCount = Field(2000, description="The most jobs whose site factor is changed in one pass.")


class Recorder(Section):
    """The settings of the recorder, which keeps the history and writes each job's summary for `sacct`."""

    keep_days: PositiveCount = Field(400, description="Events and job records are deleted after this many days.")
    keep_power_days: PositiveCount = Field(
        35,
        description="The devices' power history, which `headroom` reads, is deleted after this many days, or sooner "
        "if it passes 512 MB.",
    )
    keep_gb: PositiveCount = Field(
        20, description="If the history grows past this many GB, the oldest events and job records are deleted early."
    )
    sacct_summary: Annotated[Literal["enforce", "always", "never"], CaseBlind] = Field(
        "enforce",
        description="Which jobs get a summary in `sacct`: `enforce` for the jobs that ran in enforce mode, `always` "
        "for all, or `never` for none.",
    )
    sacct_field: CommentField = Field(
        "AdminComment",
        description="The field that gets the summary: `AdminComment` or `SystemComment`. If a job's `AdminComment` is"
        " not plain text, its summary goes to `SystemComment`.",
    )
    sacct_delay_s: Seconds = Field(
        120,
        description="How long the recorder waits after a job's end before it writes the summary, so that other tools "
        "can write first.",
    )
    sacct_per_minute: PositiveCount = Field(120, description="The most summaries that are written in one minute.")


class Config(Section):
    """The settings for the whole cluster."""

    version: Count = Field(CONFIG_VERSION, description="The version of this file's format.")
    mode: Mode = Field(
        "observe",
        description="With `observe`, slurm-power decides and records but changes nothing. With `enforce`, it acts. "
        "With `off`, it does neither, whatever any override says.",
    )
    include: str | tuple[str, ...] = Field(
        (),
        description="A file, or a list of files, that holds [more of the power tree](power.md#the-tree).",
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
