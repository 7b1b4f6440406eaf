"""Does the agent's work on the caps once, for a hook or a command that finds no agent running."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from slurm_power.agent import last_good
from slurm_power.agent.caps.node import NodeCaps
from slurm_power.config.schema import Config
from slurm_power.errors import SlurmPowerError
from slurm_power.history.spool import Spool
from slurm_power.service.daemon import sender_to_recorder
from slurm_power.wire.messages import encode


@contextlib.contextmanager
def standalone_caps(node: str, config: Config) -> Iterator[NodeCaps]:
    state_dir = config.paths.state / "node" / node
    spool = Spool(state_dir / "spool")
    with contextlib.closing(NodeCaps(node, lambda: config, lambda record, **_: spool.put(encode(record)))) as caps:
        yield caps
    # Caps alone need no key and no recorder. The records then wait in the spool.
    with contextlib.suppress(SlurmPowerError):
        sender_to_recorder(config, state_dir).flush(0.3)


def run_hook(kind: str, node: str, run_dir: str, config_path: str) -> None:
    config = last_good.load_for_hook(Path(config_path), Path(run_dir))
    with standalone_caps(node, config) as caps:
        caps.run_hook(kind, os.environ)
        caps.sweep()


def apply_safe_cap(node: str, config_path: Path) -> None:
    with standalone_caps(node, last_good.load_at_boot(config_path, node)) as caps:
        caps.give_up_leases()
