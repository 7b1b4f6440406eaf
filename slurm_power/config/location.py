"""Finds the config file. This is separate from `load`, which takes far longer to import."""

import os
from pathlib import Path

DEFAULT_PATH = Path("/etc/slurm/slurm-power.toml")


def find_config(given: Path | None = None) -> Path:
    return (given or Path(os.environ.get("SLURM_POWER_CONF") or DEFAULT_PATH)).absolute()
