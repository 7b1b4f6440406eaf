"""How a fence fails."""

from slurm_power.errors import SlurmPowerError


class FenceError(SlurmPowerError):
    """The node may still be running. One line: the cause, a semicolon, the next step."""


class FenceCalledOffError(FenceError):
    """Whoever asked for it has changed their mind, as when the node answers again."""

    def __init__(self) -> None:
        super().__init__("it was called off")
