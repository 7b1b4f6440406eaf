"""How a fence fails."""

from slurm_power.errors import SlurmPowerError


class FenceError(SlurmPowerError):
    """The node may still be running. One line: the cause, a semicolon, the next step."""
