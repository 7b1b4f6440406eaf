"""Where each target's backlog is kept."""

from pathlib import Path

from slurm_power.config.notify import Notify
from slurm_power.config.schema import Config
from slurm_power.files import StateFile
from slurm_power.recorder.notify.backlog import Backlog


def outbox_folder(config: Config) -> Path:
    return config.paths.state / "recorder/notify"


def outbox_name(target: Notify) -> str:
    return f"{target.name}.{target.type}.json"


def outbox(folder: Path, target: Notify, first_sequence: int = 0) -> StateFile[Backlog]:
    """The file that keeps the target's backlog. A new one starts after the event `first_sequence`."""
    return StateFile(folder / outbox_name(target), Backlog, lambda: Backlog(sequence=first_sequence))
