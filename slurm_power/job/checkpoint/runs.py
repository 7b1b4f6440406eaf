"""Gives the folder to one run at a time. A run is one start of the program, and an earlier one can harm no later one.

A new run first makes its claim and then looks at the folder. A run that publishes or prunes first changes the folder
and then looks for a later claim. So at least one of the two sees the other. A claim has a heartbeat that shows that
its run is alive, so that opening the folder by mistake cannot end a training.

All ranks of a run resume from the same checkpoint: the latest whose files are as they were saved. Rank 0 chooses it,
except that a large one is checked by all ranks together, a share each.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import shutil
import socket
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from slurm_power.job import api
from slurm_power.job.checkpoint import storage
from slurm_power.job.checkpoint.storage import CheckpointError, Entry, SupersededError, claim_name, list_entries

log = logging.getLogger(__name__)

_RUN_FILE = "run.json"
_ENDED = "ended"
_HEARTBEAT_S = 5.0
_SILENT_S = 30.0
_MAX_WAIT_S = 60.0  # A job that is being ended has 30 s, by Slurm's default KillWait.
_MAX_BYTES_FOR_ONE_RANK = 2**30  # Rank 0 reads this much in a second or two.
# Together they are the same for all ranks of one step, and different after a requeue.
_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")


class RankInRun(NamedTuple):
    """What a rank knows of its run."""

    folder: Path
    run: int
    rank: int
    ranks: int
    keep: int | None
    patience_s: float
    resumed: tuple[int, int] = (0, 0)  # the run and save that it resumed from


class Owner(NamedTuple):
    """The process that holds a claim. These fields are stored in the claim."""

    host: str
    pid: int
    job: str  # empty outside Slurm
    restarts: int
    pid_space: str

    def __str__(self) -> str:
        job = f"job {self.job.partition('@')[0]}, " if self.job else ""
        return f"{job}process {self.pid} on {self.host}"

    def has_died(self) -> bool:
        """False where that cannot be seen from here."""
        if not self.pid_space or self.pid_space != _pid_space():
            return False
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


def this_process() -> Owner:
    job = os.environ.get("SLURM_JOB_ID", "")
    if job:
        job += "@" + os.environ.get("SLURM_CLUSTER_NAME", "")
    return Owner(socket.gethostname(), os.getpid(), job, api.whole_number("SLURM_RESTART_COUNT"), _pid_space())


def _pid_space() -> str:
    """The same only for processes that see the same pids. Containers and hosts may share a name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


class Claim(NamedTuple):
    owner: Owner
    heartbeat_at: float  # by the storage's clock


def read_claim(path: Path) -> Claim | None:
    try:
        with open(path / _RUN_FILE, "rb") as file:  # Opening a file makes NFS ask for its time anew.
            return Claim(Owner(**json.load(file)["launch"]), os.fstat(file.fileno()).st_mtime)
    except (OSError, ValueError, KeyError, TypeError):
        return None


class Heartbeat:
    """Touches a run's claim in the background, until `end`."""

    def __init__(self, path: Path) -> None:
        self._path, self._pid, self._has_ended = path, os.getpid(), threading.Event()
        threading.Thread(target=self._beat, name="slurm-power-claim", daemon=True).start()

    def _beat(self) -> None:
        while not self._has_ended.is_set():
            try:
                os.utime(self._path / _RUN_FILE)
            except FileNotFoundError:  # A later run has the folder.
                return
            except OSError:
                pass
            self._has_ended.wait(_HEARTBEAT_S)

    def end(self) -> None:
        self._has_ended.set()
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                (self._path / _ENDED).touch()


def _await_turn(proposal: Path, path: Path, patience_s: float, *, has_saved: bool) -> None:
    """Return once the run with the claim at `path` has ended, is silent, or must give way to our proposed claim."""
    ours, theirs = read_claim(proposal), read_claim(path)
    if not (ours and theirs) or _takes_over(ours.owner, theirs.owner, has_saved=has_saved):
        return
    # A count alone proves nothing, since a job may have inherited it from the job that submitted it.
    seems_superseded = ours.owner.job == theirs.owner.job and ours.owner.restarts < theirs.owner.restarts
    last_heartbeat_s, has_warned = min(0.0, theirs.heartbeat_at - ours.heartbeat_at), False
    for waited_s in storage.polls(min(_MAX_WAIT_S, patience_s / 2)):
        latest = read_claim(path)
        if not latest or (path / _ENDED).exists() or latest.owner.has_died():
            return
        if latest.heartbeat_at != theirs.heartbeat_at:
            theirs, last_heartbeat_s = latest, waited_s
            if seems_superseded:
                break
        if waited_s - last_heartbeat_s > _SILENT_S:
            return
        if not has_warned:
            has_warned = True
            log.warning("slurm-power: %s: waiting to see whether %s has ended", path.parent, theirs.owner)
    raise SupersededError(
        f"{path.parent} is in use by {theirs.owner}; end that first, or give each training its own "
        "folder; to only read, call slurm_power.job.api.latest_checkpoint"
    )


def _takes_over(ours: Owner, theirs: Owner, *, has_saved: bool) -> bool:
    """Whether we may take the folder at once, without waiting to see if its owner has ended."""
    if ours == theirs:
        return True  # A notebook's cell has been run again.
    if ours.job == theirs.job:
        return ours.restarts > theirs.restarts
    # What opened the folder while a training waited for its restart, and has saved nothing, may only be reading.
    return ours.restarts > 0 and not has_saved


def begin_run(folder: Path, patience_s: float) -> int:
    """Return the new run's number. From then on, no earlier run can publish or prune."""
    storage.make_folder(folder)
    run = _claim(folder, patience_s)
    for entry in list_entries(folder):
        if entry.run < run and entry.kind != "checkpoint":
            storage.move_to_trash(entry.path)
    check_is_latest(folder, run, list_entries(folder))  # The number may be one whose claim a later run has swept away.
    return run


def check_is_latest(folder: Path, run: int, found: list[Entry]) -> None:
    if found and found[-1].run > run:
        claim = read_claim(folder / claim_name(found[-1].run))
        owner = f" ({claim.owner})" if claim else ""
        raise SupersededError(
            f"{folder}: run {found[-1].run}{owner} has taken over from this one, run {run}, which may save no more; "
            "end it, and give jobs that run at once a folder each"
        )


def prune(context: RankInRun, save: int) -> None:
    """After this save is published: remove all but the last `keep` checkpoints, and what failed saves left."""
    folder, run, keep = context.folder, context.run, context.keep
    found = list_entries(folder)
    if found[-1].run > run:
        return  # That run may be loading any of them.
    older = [entry for entry in found if (entry.run, entry.save) < (run, save)]
    # Those that this run passed over are damaged. They neither count nor go until older ones do.
    published = [entry[:2] for entry in older if entry.kind == "checkpoint"]
    intact = [number for number in published if number[0] == run or number <= context.resumed]
    oldest_kept = [*intact, (run, save)][-keep:][0] if keep else (0, 0)
    for entry in older:
        if entry.kind == "checkpoint" and entry[:2] < oldest_kept:
            _trash_unless_read(entry.path)
        elif entry.kind != "checkpoint" and (entry.kind, entry.run) != ("claim", run):
            storage.move_to_trash(entry.path)
    storage.empty_trash(folder)


def _trash_unless_read(path: Path) -> None:
    """A reader holds a shared lock on the manifest. Such a checkpoint is pruned after a later save."""
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(open(path / api.MANIFEST, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:  # It is damaged, or this mount has no locks.
            pass
        storage.move_to_trash(path)


def _claim(folder: Path, patience_s: float) -> int:
    """Renaming a folder onto one that is not empty fails, so each number goes to one run."""
    proposal = folder / f".bid-{uuid.uuid4().hex}"
    proposal.mkdir()
    try:
        record = {"version": api.CHECKPOINT_VERSION, "launch": this_process()._asdict()}
        storage.write_json(proposal / _RUN_FILE, record)
        while True:
            found = list_entries(folder)
            last = max((entry.run for entry in found), default=0)
            has_saved = any(entry.run == last and entry.save for entry in found)
            _await_turn(proposal, folder / claim_name(last), patience_s, has_saved=has_saved)
            if any(entry.run > last for entry in list_entries(folder)):
                continue  # Another has come first while this one waited.
            try:
                os.rename(proposal, folder / claim_name(last + 1))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                    raise
            # Over NFS a rename can report a failure and still have happened.
            if proposal.name not in os.listdir(folder):
                return last + 1
    finally:
        shutil.rmtree(proposal, ignore_errors=True)


def broadcast_through_files(context: RankInRun, value: Any) -> Any:
    """Return rank 0's value on every rank, for ranks that have no other way to talk.

    Each rank asks under a random name, so that it can never read an answer that was meant for an earlier run.
    """
    step = "-".join(re.sub(r"\W", "", os.environ.get(name, "0")) for name in _STEP_VARIABLES)
    meeting = context.folder / f".meeting-{step}"
    if context.rank:
        return _ask(meeting, context.rank, context.patience_s)
    if context.ranks > 1:
        _answer(meeting, value, context.ranks, context.patience_s)
        storage.move_to_trash(meeting)
    return value


def _ask(meeting: Path, rank: int, patience_s: float) -> Any:
    name = f"{rank}-{uuid.uuid4().hex}"
    for _ in storage.polls(patience_s):
        # Rank 0 may still be clearing away the meeting before.
        with contextlib.suppress(FileNotFoundError):
            with contextlib.suppress(FileExistsError):  # `exist_ok` looks again, and fails if it has gone by then.
                meeting.mkdir(parents=True)
            names = os.listdir(meeting)
            if f"{name}.answer" in names:
                value = storage.read_json(meeting / f"{name}.answer")
                with contextlib.suppress(FileNotFoundError):
                    storage.rename(meeting / f"{name}.ask", meeting / f"{name}.thanks")
                return value
            if f"{name}.ask" not in names:
                (meeting / f"{name}.ask").touch()
    raise CheckpointError(f"{meeting.parent}: rank 0 did not come in {patience_s:g} s; open this folder on every rank")


def _answer(meeting: Path, value: Any, ranks: int, patience_s: float) -> None:
    meeting.mkdir(exist_ok=True)
    missing = {str(rank) for rank in range(1, ranks)}
    answered: set[str] = set()
    for _ in storage.polls(patience_s):
        messages = [name.split(".", 1) for name in os.listdir(meeting) if "." in name]
        missing -= {name.partition("-")[0] for name, kind in messages if kind == "thanks" and name in answered}
        if not missing:
            return
        for name, kind in messages:
            if kind == "ask" and name not in answered and name.partition("-")[0] in missing:
                storage.write_json(meeting / f"{name}.answer", value)
                answered.add(name)
    raise CheckpointError(
        f"{meeting.parent}: {len(missing)} of {ranks} ranks did not come in {patience_s:g} s, first rank "
        f"{min(map(int, missing))}; open this folder on every rank, or pass rank=0 and ranks=1 if only one saves"
    )


def choose_on_rank_0(folder: Path, names: list[str], ranks: int) -> tuple[str | None, list[str]]:
    """Return the chosen checkpoint, or else those among which all ranks must choose together."""
    for index, name in enumerate(names):
        if api.is_intact(folder / name, None):
            manifest = storage.read_json(folder / name / api.MANIFEST)
            if ranks > 1 and "crc32" in manifest and sum(manifest["files"].values()) > _MAX_BYTES_FOR_ONE_RANK:
                return None, names[index:]
            if api.is_intact(folder / name, slice(None)):
                return name, []
    return None, []


def choose_with_all_ranks(context: RankInRun, names: list[str]) -> str | None:
    """Each rank reads a share of the files, and leaves what it found in the run's claim. Rank 0 sums that up."""
    share = slice(context.rank, None, context.ranks)
    for name in names:
        meeting = context.folder / claim_name(context.run) / f"check-{name}"
        meeting.mkdir(exist_ok=True)
        try:
            found = "whole" if api.is_intact(context.folder / name, share) else "damaged"
        except (OSError, RuntimeError) as error:
            found = f"{context.folder / name} cannot be checked: rank {context.rank}: {storage.describe_error(error)}"
        storage.write_json(meeting / str(context.rank), found)
        verdict_path = meeting.with_name(f"verdict-{name}")
        if context.rank == 0:
            findings = _gather(meeting, {str(rank) for rank in range(context.ranks)}, context.patience_s)
            storage.write_json(verdict_path, min(findings - {"whole"}, default="whole"))
        (verdict,) = _gather(meeting.parent, {verdict_path.name}, context.patience_s)
        if verdict == "whole":
            return name
        if verdict != "damaged":
            raise CheckpointError(verdict)
    return None


def _gather(meeting: Path, names: set[str], patience_s: float) -> set[str]:
    for _ in storage.polls(patience_s):
        if names.issubset(os.listdir(meeting)):
            return {storage.read_json(meeting / name) for name in names}
    raise CheckpointError(f"{meeting}: not every rank checked its share in {patience_s:g} s; raise patience_s")
