"""What is on its way to the watchdog."""

import contextlib
import time
from collections.abc import Callable, Iterator

from slurm_power.history.spool import Spool
from slurm_power.service.daemon import Daemon
from slurm_power.wire.messages import MAX_FINDING_AGE_S, Diagnostics, Finding, News, WireError, decode
from slurm_power.wire.spooled_sender import Speaker, SpooledSender

_POLL_S = 0.02
_NEWEST = 100  # With no watchdog the spool grows, and an epilog must not read it all.


class Outbox:
    def __init__(self, daemon: Daemon, speaker: Speaker) -> None:
        controller = daemon.config.controller
        # In the run folder, since a reboot makes a finding that was never delivered obsolete.
        self._spool = Spool(daemon.run_dir / "findings")
        self.courier = SpooledSender(
            self._spool, controller.hosts, controller.watchdog_port, daemon.key, speaker
        ).start()

    def _unconfirmed(self) -> Iterator[tuple[str, News]]:
        """From the spool itself, which also has what an earlier agent left."""
        for name in self._spool.names()[-_NEWEST:]:
            with contextlib.suppress(WireError):
                yield name, decode(self._spool.read(name) or b"", News)

    def drop_dossiers(self) -> None:
        """The run folder is memory, so with no watchdog only the newest is kept."""
        for name, message in self._unconfirmed():
            if isinstance(message, Diagnostics):
                self._spool.remove(name)

    def wait_for_receipts(self, counts: Callable[[str], bool], until_s: float) -> None:
        """Of the serious findings in the checks that count."""
        oldest = time.time() - MAX_FINDING_AGE_S
        findings = ((name, message) for name, message in self._unconfirmed() if isinstance(message, Finding))
        names = {name for name, f in findings if f.action != "ignore" and f.time > oldest and counts(f.check)}
        while any((self._spool.folder / name).exists() for name in names) and time.monotonic() < until_s:
            time.sleep(_POLL_S)
