"""What the agent checks on its node, which checks may act, and the site's own actions for kernel log codes."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from slurm_power.config.types import (
    AbsolutePath,
    CaseBlind,
    Count,
    HostSet,
    Listed,
    ModeName,
    Name,
    PositiveCount,
    Seconds,
    Section,
)
from slurm_power.faults.rules import LOG_CHECK, LOG_RULES, Action
from slurm_power.text import quoted

KERNEL_LOG = LOG_CHECK
DEAD_NODE = "dead-node"
BUILT_IN = (
    KERNEL_LOG,
    DEAD_NODE,
    *("nvml", "gpu-count", "gpu-recovery", "fabric", "ecc", "remap", "nvlink", "pcie", "slowdown"),
    *("infiniband", "mounts", "disk", "memory"),
)


def _runnable(argv: Any) -> Any:
    if isinstance(argv, str):
        raise ValueError(f'{quoted(argv)} is one string, but no shell splits it; write a list, like ["nhc", "-a"]')
    if isinstance(argv, list | tuple) and (not argv or not argv[0] or any("\0" in str(word) for word in argv)):
        raise ValueError('it names no program, or holds a NUL; write a list, like ["nhc", "-a"]')
    return argv


def _unit_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w:@.\\-]*", name, re.ASCII):
        raise ValueError(f'{quoted(name)} is not the name of a service; write it like "nvidia-dcgm"')
    return name


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Argv = Annotated[tuple[str, ...], BeforeValidator(_runnable)]
_Paths = Annotated[tuple[AbsolutePath, ...], Listed]
_Exits = Annotated[tuple[Annotated[PositiveCount, Field(le=255)], ...], BeforeValidator(_as_list), Field(min_length=1)]
_CheckNames = Annotated[tuple[Annotated[Name, CaseBlind], ...], Listed]


class Timing(Section):
    """How often the built-in probes run, and how patient they are."""

    interval_s: Seconds = Field(10, description="Time between runs of each probe.")
    timeout_s: Seconds = Field(10, description="A probe that takes longer raises an alert.")
    confirm_s: Seconds = Field(30, description="How long a fault that may pass by itself must last to drain.")
    hang_s: Seconds = Field(60, description="How long NVML or a mount must then stay out of reach to drain.")
    stall_s: Seconds = Field(1800, description="The same for NVML, while a job that may be stalling it still runs.")
    settle_s: Seconds = Field(120, description="How long a port, link, mount or clock must be well again to count.")


class GpuChecks(Section):
    """The GPUs' probes, and their remedy."""

    max_corrected_per_min: PositiveCount = Field(10_000, description="More corrected ECC errors than this drain.")
    reset_command: _Argv = Field(
        ("nvidia-smi", "--gpu-reset", "-i", "%u"), description="Resets one GPU: `%u` is its UUID, `%n` the node."
    )
    reset_timeout_s: Seconds = Field(120, description="How long that may take.")
    reset_stops: Annotated[tuple[Annotated[str, AfterValidator(_unit_name)], ...], Listed] = Field(
        ("nvidia-dcgm-exporter", "dcgm-exporter", "docker.dcgm-exporter", "nvsm", "nvidia-dcgm", "dcgm"),
        description="systemd services that hold the GPUs open. Those that run are stopped for a reset.",
    )


class Infiniband(Section):
    """InfiniBand and RoCE ports."""

    sysfs: AbsolutePath = Field(Path("/sys/class/infiniband"), description="The adapters; `%n` is the node.")
    max_flaps: Count = Field(2, description="A link that drops more often than this in `flap_window_s` drains.")
    flap_window_s: Seconds = Field(600, description="The period over which drops are counted.")


class Storage(Section):
    """Only what is listed here is checked. `%n` is the node."""

    mounts: _Paths = Field((), description="Mount points that must be mounted, and answer.")
    disks: _Paths = Field((), description="Folders whose file systems must have room.")
    min_free_percent: Annotated[Count, Field(le=99)] = Field(2, description="Of their space, and of their inodes.")


class Command(Section):
    """One of the site's own checks. It runs as root, with no shell."""

    name: Annotated[Name, CaseBlind] = Field(description="For `observe`, `off` and events.")
    argv: _Argv = Field(description="The program and its arguments; `%n` is the node.")
    nodes: HostSet | None = Field(None, description="A hostlist. Unset: every node.")
    interval_s: Seconds = Field(300, description="Time between runs.")
    timeout_s: Seconds = Field(60, description="Then its process group is killed, which only raises an alert.")
    fault_exits: _Exits = Field((2,), description="The exit statuses that mean a fault. Others but 0 only alert.")
    action: Annotated[Action, CaseBlind] = Field(
        "drain", description="For a fault: `ignore`, `drain`, or `requeue` every job on the node."
    )
    at_epilog: bool = Field(False, description="Also run it when a job ends; the epilog waits up to 3 s for it.")
    only_when_idle: bool = Field(False, description="Start it only while no job holds a GPU.")

    @field_validator("name")
    @classmethod
    def _is_free(cls, name: str) -> str:
        if name in BUILT_IN and name != "fabric":  # A stored config may have that name; the two then share a mode.
            raise ValueError(f"{quoted(name)} is a built-in check; choose another name")
        return name


class Checks(Section):
    """The [health checks](../faults.md)."""

    command: tuple[Command, ...] = ()  # first, since the two lists are checked against it
    observe: _CheckNames = Field((), description="Checks that only say what they would do.")
    off: _CheckNames = Field((), description="Checks that do not run.")
    timing: Timing = Timing()
    gpu: GpuChecks = GpuChecks()
    infiniband: Infiniband = Infiniband()
    storage: Storage = Storage()

    @field_validator("command")
    @classmethod
    def _names_differ(cls, commands: tuple[Command, ...]) -> tuple[Command, ...]:
        names = [command.name for command in commands]
        if len(set(names)) < len(names):
            raise ValueError(f"two commands are named {quoted(max(names, key=names.count))}; rename one")
        return commands

    @field_validator("observe", "off")
    @classmethod
    def _are_known(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if "command" not in info.data:  # It has a mistake of its own.
            return names
        known = [*BUILT_IN, *(command.name for command in info.data["command"])]
        for name in names:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                step = f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
                raise ValueError(f"{quoted(name)} is not a check; {step}")
        return names

    @model_validator(mode="after")
    def _each_has_one_mode(self) -> Self:
        if both := [name for name in self.observe if name in self.off]:
            raise ValueError(f"{quoted(both[0])} is in both observe and off; keep it in one")
        return self

    def mode_of(self, check: str) -> ModeName:
        """The check's own mode. The watchdog's mode applies on top of it."""
        if check in self.off:
            return "off"
        return "observe" if check in self.observe else "enforce"


_NUMBERED = re.compile(r"xid[1-9]\d{0,3}|sxid[1-9]\d{0,4}(-fatal|-nonfatal)?")


def _normal(key: str) -> str:
    """People copy codes as the driver spells them: `Xid 109`."""
    return re.sub(r"^(s?xid)[ _-]*0*(?=\d)", r"\1", key.strip().lower())


def _code(key: Any) -> str:
    code = _normal(str(key))
    if code == "xid154-none":
        raise ValueError("xid154-none says that a GPU has recovered, so it takes no action; remove the key")
    if code in LOG_RULES or _NUMBERED.fullmatch(code):
        return code
    close = [f"xid{code}"] if code.isdecimal() else difflib.get_close_matches(code, LOG_RULES, n=1)
    step = f"did you mean {close[0]}?" if close else "write one like xid109, sxid12028 or nvme-down"
    raise ValueError(f"{quoted(str(key))} is not a code of docs/reference/fault-codes.md; {step}")


def _each_code_once(table: Any) -> Any:
    if not isinstance(table, dict):
        raise ValueError('this is a table; head it [kernel_log.actions], with lines like xid109 = "ignore"')
    spelled: dict[str, str] = {}
    for key in table:
        if spelled.setdefault(_normal(key), key) != key:
            raise ValueError(f"{quoted(spelled[_normal(key)])} and {quoted(key)} are the same code; remove one")
    return table


_Actions = dict[Annotated[str, PlainValidator(_code)], Annotated[Action, CaseBlind]]


class KernelLogPolicy(Section):
    """What the agent and `triage` make of [the kernel log](fault-codes.md)."""

    actions: Annotated[_Actions, BeforeValidator(_each_code_once)] = Field(
        {}, description='`ignore`, `drain` or `requeue` by code, in place of the default: `{ xid109 = "ignore" }`.'
    )
