"""Checks the path that `--plot` is given."""

import importlib.util
from pathlib import Path

from slurm_power.errors import SlurmPowerError
from slurm_power.libraries import how_to_get

_SUFFIXES = (".png", ".svg", ".pdf")


def check_can_draw(path: Path) -> None:
    """Call this before the run, so that nobody waits for a refusal."""
    if path.suffix.lower() not in _SUFFIXES:
        raise SlurmPowerError(f"cannot draw {path}; end its name in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}")
    if not path.parent.is_dir():
        raise SlurmPowerError(f"cannot draw {path}, since there is no folder {path.parent}; make it")
    if not importlib.util.find_spec("matplotlib"):
        raise SlurmPowerError(f"--plot needs matplotlib; {how_to_get('plot')}")
