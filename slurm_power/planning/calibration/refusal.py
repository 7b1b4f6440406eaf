"""The error for data that cannot support a calibration, with the code that `--json` gives."""

from typing import Literal

from slurm_power.errors import SlurmPowerError

RefusalCode = Literal[
    "one_feed",
    "too_short",
    "no_overlap",
    "gaps",
    "flat_load",
    "flat_meter",
    "light_load",
    "offset_unknown",
    "poor_fit",
    "implausible",
]


class CalibrationRefusedError(SlurmPowerError):
    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(message)
        self.code = code
