"""Lets a training program report its steps to `slurm-power run`, and learn when to save and when to stop.

    for step in range(first, last + 1):
        train_one_step()
        api.step(step)
        if api.should_checkpoint():
            with api.saving():
                save(step)
        if api.should_stop():
            break

This file needs only Python 3.8 and its standard library, so it can be copied alone into a project (MIT licence).
Outside the wrapper it writes nothing, and never asks for a stop.

It talks to the wrapper through one folder. Ranks agree with no collective: at steps that they all know, each
reads a symbolic link that holds the decision and names the next such step. The first to get there creates it. The
file server lets only one succeed and the link never changes, so a cache can delay an answer but not alter it.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import fcntl
import json
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

__all__ = [
    "Checkpoint",
    "busy",
    "configure",
    "is_dimmed",
    "latest_checkpoint",
    "report_save",
    "saving",
    "should_checkpoint",
    "should_stop",
    "step",
]

VERSION = 1  # of the folder's files
FOLDER_VARIABLE = "SLURM_POWER_RUN"
JOB_VARIABLE = "SLURM_POWER_RUN_JOB"  # A job that is submitted from another inherits that one's folder.
STACKS_PREFIX = "slurm-power-stacks-"
STACKS_SIGNAL = 41  # A real-time signal, which no launcher or library uses.

# Each launcher's rank and size, the innermost first. SLURM_NTASKS would mislead: the batch script has it too.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),  # PMIx has no variable for the size.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_REPORT_EVERY_S = 1.0
_LOOKUPS_PER_S = 500  # by all ranks together
_MIN_PERIOD_S, _MAX_PERIOD_S = 1.0, 30.0
_MAX_STRIDE = 256  # calls between decisions; it bounds the wait when steps suddenly become slow
_FOLDER_TIMEOUT_S = 90.0  # NFS may deny for 60 s that a file exists.
_VERDICT_TIMEOUT_S = 5.0
_SLOW_VERDICT_TIMEOUT_S = 20.0  # once the wrapper has said that it is still asking
_CHECKPOINT_NAME = re.compile(r"run-([0-9]+)-save-([0-9]+)-step-([0-9]+)")
CHECKPOINT_VERSION = 1
MANIFEST = "checkpoint.json"


class Checkpoint(NamedTuple):
    path: Path
    step: int


class Decision(NamedTuple):
    """What all ranks do at one call of `step`. `next_call` is the call at which they next look for a decision."""

    next_call: int
    is_checkpoint: bool = False
    request: int = 0  # the last of the wrapper's requests that has been answered
    is_stop: bool = False
    is_preemptible: bool = False


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def write_json(path: Path, content: dict[str, Any]) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        temporary.write_text(json.dumps({"version": VERSION, **content}))
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise


def read_mark(path: Path) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def set_mark(path: Path, text: str) -> str | None:
    """Create a symbolic link to `text`. Return what its first creator wrote, or None if that cannot be read yet."""
    try:
        os.symlink(text, path)
    except OSError:
        refresh_nfs_cache(path.parent)
        return read_mark(path)
    return text


def refresh_nfs_cache(folder: Path) -> None:
    """Opening a folder makes NFS check what it has cached of it."""
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY))


def find_rank() -> tuple[int, int | None]:
    """This process's rank, and the number of ranks if a launcher gives it. A bad value raises ValueError."""
    for rank, ranks in _RANK_VARIABLES:
        if os.environ.get(rank) and os.environ.get(ranks):
            return whole_number(rank), whole_number(ranks)
    lone_ranks = (os.environ.get(rank, "") for rank, _ in _RANK_VARIABLES)
    return next((int(text) for text in lone_ranks if text.isdecimal()), 0), None


def whole_number(variable: str) -> int:
    text = os.environ.get(variable) or "0"
    if not text.strip().isdecimal():
        raise ValueError(f"{variable} is {text!r}; set it to a whole number, or unset it")
    return int(text)


def _warn(text: str) -> None:
    print(f"slurm-power: {text}", file=sys.stderr, flush=True)


class Session:
    """One process's connection to the wrapper. The public functions use one that is made from the environment."""

    def __init__(self, folder: Path | None, rank: int = 0, ranks: int = 1) -> None:
        self.folder, self.rank, self.ranks = folder, rank, ranks
        self.every_steps: int | None = None
        self.is_checkpoint = False
        self.decision = Decision(next_call=1)
        self.progress: dict[str, Any] = {"steps": 0, "saves": 0, "blocked_s": 0.0, "busy": 0, "longest_gap_s": 0.0}
        self._pid = os.getpid()
        self._calls = self._decided_call = 0
        self._stepped_s = self._decided_s = self._saved_s = time.monotonic()
        self._reported_s = self._orders_read_s = float("-inf")
        self._orders: dict[str, Any] = {}
        self._has_warned = self._follows_exception = False
        self._earlier_programs = 0  # the programs that have stepped and ended under this wrapper

    @property
    def _lookup_period_s(self) -> float:
        return min(_MAX_PERIOD_S, max(_MIN_PERIOD_S, self.ranks / _LOOKUPS_PER_S))

    def step(self, number: int) -> None:
        self._calls += 1
        self.is_checkpoint = bool(self.every_steps and number % self.every_steps == 0)
        if self._calls == 1:
            self._await_orders()
        if self.folder is None:
            return
        now_s, progress = time.monotonic(), self.progress
        if self._calls == 1:
            progress["first_step_at"], self._saved_s = time.time(), now_s
            with contextlib.suppress(OSError):
                self._earlier_programs = sum(name.startswith("over-") for name in os.listdir(self.folder))
            self._follows_exception = self.rank == 0 and bool(read_mark(self.folder / "raised"))
        else:
            progress["longest_gap_s"] = max(progress["longest_gap_s"], now_s - self._stepped_s)
        if self._calls == 2 and self._follows_exception:  # A launcher has started the program again, and it runs.
            with contextlib.suppress(OSError):
                os.unlink(self.folder / "raised")
        progress["steps"], progress["step"], progress["step_at"] = self._calls, number, time.time()
        self._stepped_s = now_s
        if self._calls >= self.decision.next_call:
            program = f"-{self._earlier_programs}" if self._earlier_programs else ""
            self._decide(self.folder / "decisions" / f"{self._calls}-{number}{program}")
        if self._calls == 1 or now_s - self._reported_s >= _REPORT_EVERY_S:
            self.report()

    def _await_orders(self) -> None:
        """A rank that went on without the folder would not save when the others do, and they would wait for ever."""
        deadline_s = time.monotonic() + (_FOLDER_TIMEOUT_S if self.ranks > 1 else 0)
        while self.folder and not self._read_orders():
            if time.monotonic() >= deadline_s:
                problem = f"cannot read {self.folder}/orders.json; give `slurm-power run` a --dir that every rank sees"
                if self.ranks > 1:
                    raise RuntimeError(f"slurm-power: rank {self.rank} {problem}")
                _warn(problem)
                self.folder = None
            else:
                time.sleep(0.2)
                refresh_nfs_cache(self.folder.parent)
                refresh_nfs_cache(self.folder)
        if self.folder and self._orders.get("version") != VERSION:
            _warn(f"{__file__} speaks version {VERSION}, unlike the wrapper, and does nothing; copy its api.py again")
            self.folder = None

    def _read_orders(self) -> dict[str, Any]:
        self._orders_read_s = time.monotonic()
        if self.folder:
            self._orders = read_json(self.folder / "orders.json") or self._orders
        return self._orders

    def is_dimmed(self) -> bool:
        if time.monotonic() - self._orders_read_s >= self._lookup_period_s:
            self._read_orders()
        return bool(self._orders.get("is_dimmed"))

    def _next_call(self) -> int:
        """About one lookup period ahead. It is a multiple of a power of two, so ranks that lose step meet again."""
        calls = self._calls - self._decided_call
        wanted = calls * self._lookup_period_s / max(time.monotonic() - self._decided_s, 1e-9)
        stride = 1 << (int(max(1, min(wanted, 2 * calls, _MAX_STRIDE))).bit_length() - 1)
        return (self._calls // stride + 1) * stride

    def _propose(self) -> Decision:
        orders, last = self._read_orders(), self.decision
        request = max(last.request, orders.get("request", 0))
        is_asked = request > last.request
        is_due = time.monotonic() - self._saved_s >= (orders.get("interval_s") or float("inf"))
        is_stop = last.is_stop or (is_asked and bool(orders.get("is_stop")))
        return Decision(self._next_call(), is_asked or is_due, request, is_stop, bool(orders.get("is_preemptible")))

    def _decide(self, path: Path) -> None:
        """Read the decision at `path`, or make it if this rank is the first there."""
        deadline_s = time.monotonic() + (0 if self._has_warned or self.ranks == 1 else _FOLDER_TIMEOUT_S)
        while True:
            text = read_mark(path) or set_mark(path, ",".join(str(int(value)) for value in self._propose()))
            if not (text or os.path.isdir(path.parent)):  # The wrapper has ended.
                self.folder = None
                return
            if text or time.monotonic() >= deadline_s:
                break
            time.sleep(0.05)
        last = self.decision
        if text:
            next_call, is_checkpoint, request, is_stop, is_preemptible = map(int, text.split(","))
            self.decision = Decision(next_call, bool(is_checkpoint), request, bool(is_stop), bool(is_preemptible))
        elif self.ranks == 1:
            self.decision = self._propose()
        else:
            if not self._has_warned:
                _warn(f"cannot write in {path.parent}, so no checkpoint is asked for; free some space there")
            self.decision = last._replace(next_call=(self._calls // 64 + 1) * 64, is_checkpoint=False)
        self._has_warned = not text
        self._decided_call, self._decided_s = self._calls, time.monotonic()
        if self.decision.is_checkpoint:
            self.is_checkpoint, self._saved_s = True, time.monotonic()
        if self.decision.is_preemptible and not last.is_preemptible and self.folder:
            _survive_preemption(self.folder)

    def should_stop(self) -> bool:
        if self.decision.is_stop and not self.progress.get("is_stopping"):
            self.report(is_stopping=True)  # A program that never asks, and then exits, has finished.
        return self.decision.is_stop

    def note_save(self, blocked_s: float) -> None:
        self._saved_s = time.monotonic()
        self.progress["blocked_s"] += blocked_s
        self.report(saves=self.progress["saves"] + 1, saved_at_steps=self._calls, saved_at=time.time())

    def note_busy(self, change: int) -> None:
        self._stepped_s = time.monotonic()
        self.report(busy=self.progress["busy"] + change)

    def close(self) -> None:
        """The command may run another program, which must not take this one's decisions for its own."""
        if self.folder and self._calls and self.rank == 0 and os.getpid() == self._pid:
            set_mark(self.folder / f"over-{self._earlier_programs}", "1")
        self.report(has_ended=not hasattr(sys, "last_value"))  # After an exception, the others may still spin.

    def report(self, **changes: Any) -> None:
        self.progress.update(changes)
        self._reported_s = time.monotonic()
        if self.folder and self.rank == 0 and os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                write_json(self.folder / "progress.json", {**self.progress, "at": time.time()})


def _install_hooks(folder: Path, rank: int) -> None:
    """Let the wrapper dump this process's stacks, and learn of its exceptions."""
    import tempfile  # The wrapper imports this file too, and its command waits for that.

    # The wrapper finds this file among the process's open ones, sends the signal, and reads it.
    with contextlib.suppress(OSError, RuntimeError):
        descriptor, path = tempfile.mkstemp(prefix=STACKS_PREFIX)
        os.unlink(path)
        faulthandler.register(STACKS_SIGNAL, descriptor, all_threads=True)
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        """A rank that raises may leave the others waiting, and that must not pass for a hang."""
        set_mark(folder / "raised", f"rank {rank} raised {kind.__name__}")
        earlier(kind, error, trace)

    sys.excepthook = hook


def _survive_preemption(folder: Path) -> None:
    """Slurm opens a preemption's grace time with SIGTERM. Any other SIGTERM still ends the process."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.signal(signal.SIGTERM, lambda *_: os.write(writer, bytes([signal.SIGTERM])))
    # Python runs no handler while the main thread waits in a collective, but it does write to this.
    earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    if earlier != -1:
        signal.set_wakeup_fd(earlier)
    ours = signal.getsignal(signal.SIGTERM)

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if earlier == -1:
            signal.set_wakeup_fd(-1)

    os.register_at_fork(after_in_child=in_child)
    threading.Thread(target=_await_sigterm, args=(folder, reader, ours), daemon=True).start()


def _await_sigterm(folder: Path, reader: int, ours: object) -> None:
    spared_until_s = None
    while True:
        if os.read(reader, 1) != bytes([signal.SIGTERM]) or signal.getsignal(signal.SIGTERM) is not ours:
            continue
        if spared_until_s is None and _is_preempted(folder):
            spared_until_s = time.monotonic() + _VERDICT_TIMEOUT_S  # Launchers repeat the signal.
        if spared_until_s is None or time.monotonic() > spared_until_s:
            import ctypes  # Only the main thread may use the signal module for this.

            ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
            os.kill(os.getpid(), signal.SIGTERM)


def _is_preempted(folder: Path) -> bool:
    set_mark(folder / "terminated", "1")
    began_s = time.monotonic()
    while not read_mark(folder / "verdict"):
        timeout_s = _SLOW_VERDICT_TIMEOUT_S if read_mark(folder / "asking") else _VERDICT_TIMEOUT_S
        if time.monotonic() - began_s >= timeout_s:
            break
        time.sleep(0.2)
        refresh_nfs_cache(folder)
    return read_mark(folder / "verdict") == "preempted"


_current: Session | None = None


def _session(rank: int | None = None) -> Session:
    global _current
    if _current is None:
        ours, job = os.environ.get(JOB_VARIABLE), os.environ.get("SLURM_JOB_ID")
        is_wrapped = os.environ.get(FOLDER_VARIABLE) and (ours is None or job is None or ours == job)
        folder = Path(os.environ[FOLDER_VARIABLE]) if is_wrapped else None
        try:
            found_rank, ranks = find_rank()
        except ValueError as error:
            found_rank, ranks = 0, None
            if folder:
                _warn(str(error))
        _current = Session(folder, found_rank if rank is None else rank, ranks or 1)
        if folder:
            _install_hooks(folder, _current.rank)
            atexit.register(_current.close)
            _current.report()
    return _current


def configure(
    *,
    flops_per_step: float | None = None,
    gpus: int | None = None,
    every_steps: int | None = None,
    rank: int | None = None,
    ranks: int | None = None,
) -> None:
    """Optional. Call it early, on every rank.

    `flops_per_step` and `gpus` are the whole job's, and give its MFU. With `every_steps`, `should_checkpoint` is
    also true at each multiple, even outside the wrapper. `rank` and `ranks` are for launchers that set no variable.
    """
    session = _session(rank)
    if rank is not None:
        session.rank = int(rank)
    session.ranks = int(ranks or session.ranks)
    session.every_steps = every_steps or session.every_steps
    if flops_per_step is not None:
        session.progress["flops_per_step"] = float(flops_per_step)
    if gpus is not None:
        session.progress["gpus"] = int(gpus)
    session.report()


def step(number: int) -> None:
    """Say that this step is done. Every rank must call it with the same numbers in the same order."""
    _session().step(int(number))


def should_checkpoint() -> bool:
    """Whether to save after the step just reported. All ranks get the same answer."""
    return _session().is_checkpoint


def should_stop() -> bool:
    """Whether to exit once that checkpoint is on disk, to be requeued. All ranks get the same answer."""
    return _session().should_stop()


def is_dimmed() -> bool:
    """Whether the job's GPUs are held below their cap. Cheap to ask; ranks may learn of a change at different steps."""
    return _session().is_dimmed()


def report_save(blocked_s: float) -> None:
    """Say that a checkpoint has just been saved, and how long training stood still for it."""
    _session().note_save(float(blocked_s))


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Around long work with no steps and idle GPUs, so that it is not taken for a hang."""
    session = _session()
    session.note_busy(1)
    try:
        yield
    finally:
        session.note_busy(-1)


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Around a save: `busy`, and then `report_save` unless the code inside has called that."""
    progress, began_s = _session().progress, time.monotonic()
    saves = progress["saves"]
    with busy():
        yield
    if progress["saves"] == saves:
        report_save(time.monotonic() - began_s)


def checksum(path: Path) -> int:
    total = 0
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(2**20):
            total = zlib.crc32(piece, total)
    return total


def is_intact(path: Path, share: slice | None) -> bool:
    """Whether a checkpoint's files are as they were saved.

    With None, it checks the size of every file. With a slice, it checks the size and content of that share of them.
    """
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["version"] > CHECKPOINT_VERSION:
            raise RuntimeError(f"{path} has format version {manifest['version']}; upgrade slurm-power or its api.py")
        sizes, sums = manifest["files"], manifest.get("crc32", {})
        names = sorted(sizes, key=lambda name: (sizes[name], name))[share or slice(None)]
        if not all((path / name).stat().st_size == sizes[name] for name in names):
            return False
        return share is None or all(checksum(path / name) == sums[name] for name in names if name in sums)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return False


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """The latest first, intact or not."""
    try:
        matches = filter(None, map(_CHECKPOINT_NAME.fullmatch, os.listdir(folder)))
    except FileNotFoundError:
        return []
    in_order = sorted(matches, key=lambda match: (int(match[1]), int(match[2])), reverse=True)
    return [Checkpoint(folder / match[0], int(match[3])) for match in in_order]


# By folder: an open file, whose shared lock keeps the training from pruning a checkpoint, and that checkpoint's files
# as they were when their content was checked.
_read_locks: dict[str, tuple[int, object]] = {}


def release_read_lock(folder: Path) -> None:
    if read_lock := _read_locks.pop(os.path.realpath(folder), None):
        os.close(read_lock[0])


def _lock_if_intact(path: Path, check_content: bool) -> bool:
    """Return whether it is intact. Only then does its lock replace this process's earlier one in that folder."""
    key = os.path.realpath(path.parent)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path / MANIFEST, "rb") as manifest:
        try:
            fcntl.flock(manifest, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:  # It is being pruned.
            return False
        except OSError:
            _warn(f"{path} cannot be locked, so it may be pruned while it is read; train with a higher `keep`")
        files = {file: file.stat().st_ctime_ns for file in path.rglob("*")} if check_content else None
        is_checked = not check_content or (key in _read_locks and _read_locks[key][1] == files)
        if is_intact(path, None if is_checked else slice(None)):
            release_read_lock(path.parent)
            _read_locks[key] = os.dup(manifest.fileno()), files
            return True
    return False


def latest_checkpoint(folder: str | os.PathLike[str], *, check_content: bool = True) -> Checkpoint | None:
    """The latest intact one that slurm_power.job.checkpoint has put there. A failing disk raises OSError.

    It is not pruned until this process ends, is given another one of that folder, or saves there itself.
    """
    while True:
        found = list_checkpoints(Path(folder))
        for checkpoint in found:
            if _lock_if_intact(checkpoint.path, check_content):
                return checkpoint
            if list_checkpoints(Path(folder))[:1] != found[:1]:
                break  # A later one has pushed it out.
        else:
            return None
