"""Who may read and change what, by Slurm's own settings."""

import os
import threading
import time

from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import Settings, SlurmError

_REFRESH_S = 30.0
_RETRY_S = 2.0


class Access:
    """Reads Slurm's settings in the background, so that a slow slurmctld delays no response."""

    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm
        self._settings: Settings | None = None
        threading.Thread(target=self._refresh_forever, name="access", daemon=True).start()

    def _refresh_forever(self) -> None:
        while True:
            try:
                self._settings = self._slurm.settings()
                time.sleep(_REFRESH_S)
            except SlurmError:
                time.sleep(_RETRY_S)

    def is_admin(self, uid: int) -> bool:
        return uid in (0, os.geteuid()) or (self._settings is not None and uid == self._settings.slurm_uid)

    def hides(self, kind: str, uid: int) -> bool:
        """Whether PrivateData hides this kind of data from the user. Until the settings are read, it hides all."""
        return not self.is_admin(uid) and (self._settings is None or kind in self._settings.private_data)
