"""Compares the nodes' own power samples with a reference meter, and proposes a correction.

`calibrate` runs these steps, and derives the correction and the cap. `panel` chooses the meter's series and its nodes.
`compare` adds the nodes up, pairs them with the meter and fits one to the other (`minutes`), after finding how far
the clocks differ (`offset`).
"""

from slurm_power.errors import SlurmPowerError


class RefusedError(SlurmPowerError):
    """The data cannot support a calibration. `code` is the reason as `--json` gives it."""

    def __init__(self, code: str, cause: str, step: str) -> None:
        super().__init__(f"{cause}; {step}")
        self.code = code
