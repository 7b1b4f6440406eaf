"""What the overview needs of Slurm, kept up by two threads, so that no answer waits for slurmctld."""

import pwd
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from slurm_power.recorder.status.model import NODES_EVERY_S
from slurm_power.service.daemon import Daemon
from slurm_power.slurm.names import job_name
from slurm_power.slurm.node_groups import NodeGroup, node_groups
from slurm_power.slurm.parse import SlurmError

_UNWATCHED_EVERY_S = 30.0
_WATCHED_FOR_S = 60.0  # after a question
_LEAST_REST_S = 0.5
# The slower slurmctld answers, the less often it is asked.
_REST_FACTOR = 10
_MAX_NODES_REST_S = 20.0
_MAX_NAMES_REST_S = 300.0
_NAMES_AT_ONCE = 10


class JobName(NamedTuple):
    label: str
    name: str | None
    uid: int
    user: str | None


class NodesSeen(NamedTuple):
    groups: list[NodeGroup]
    at_s: float | None = None
    error: str | None = None  # of the last try; the groups are then those of the last that worked


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Lookout:
    def __init__(self, daemon: Daemon) -> None:
        self.nodes = NodesSeen([])
        self._names: dict[int, tuple[str | None, str]] = {}  # by raw id: the job's and its user's
        self._daemon = daemon
        self._watched_until_s = time.monotonic() + _WATCHED_FOR_S
        self._wanted: Mapping[int, tuple[str, int]] = {}
        self._has_node_news, self._has_job_news = threading.Event(), threading.Event()
        for terms in (
            (self._read_nodes, self._has_node_news, _MAX_NODES_REST_S),
            (self._read_names, self._has_job_news, _MAX_NAMES_REST_S),
        ):
            threading.Thread(target=self._keep_up, args=terms, name="lookout", daemon=True).start()

    def look_again(self) -> None:
        self._has_node_news.set()

    def note_question(self) -> None:
        """Slurm is asked often only while somebody looks."""
        if time.monotonic() > self._watched_until_s:
            self.look_again()
        self._watched_until_s = time.monotonic() + _WATCHED_FOR_S

    def want_names(self, owners: Mapping[int, tuple[str, int]]) -> None:
        """Each job's label and uid, by raw id. The first are named first."""
        self._wanted = owners
        if owners.keys() - self._names.keys():
            self._has_job_news.set()

    def names(self) -> dict[int, JobName]:
        names = self._names
        return {
            raw_id: JobName(label, name, uid, user)
            for raw_id, (label, uid) in self._wanted.items()
            for name, user in [names.get(raw_id, (None, None))]
        }

    def _keep_up(self, read: Callable[[], float], has_news: threading.Event, max_rest_s: float) -> None:
        while True:
            has_news.clear()
            began_s = time.monotonic()
            self._daemon.attempt(read)
            rest_s = min(max(_LEAST_REST_S, (time.monotonic() - began_s) * _REST_FACTOR), max_rest_s)
            time.sleep(rest_s)
            every_s = NODES_EVERY_S if time.monotonic() < self._watched_until_s else _UNWATCHED_EVERY_S
            has_news.wait(max(0, every_s - rest_s))

    def _read_nodes(self) -> float:
        try:
            self.nodes = NodesSeen(node_groups(self._daemon.config.slurm.commands()), time.monotonic())
        except SlurmError as error:
            self.nodes = self.nodes._replace(error=str(error))
        return 0

    def _read_names(self) -> float:
        wanted, slurm = self._wanted, self._daemon.config.slurm.commands()
        self._names = {raw_id: names for raw_id, names in self._names.items() if raw_id in wanted}
        missing = [raw_id for raw_id in wanted if raw_id not in self._names]
        for raw_id in missing[:_NAMES_AT_ONCE]:
            self._names = self._names | {raw_id: (job_name(slurm, raw_id), _user(wanted[raw_id][1]))}
        if missing[_NAMES_AT_ONCE:]:
            self._has_job_news.set()
        return 0
