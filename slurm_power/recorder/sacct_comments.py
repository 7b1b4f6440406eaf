"""Takes ended jobs' summaries to sacct, off the recorder's thread and at a bounded rate."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from slurm_power.config.schema import Config, Recorder
from slurm_power.history.records import Record, Usage
from slurm_power.history.store import Store
from slurm_power.recorder.job_report import job_report, latest_job
from slurm_power.recorder.job_summary import appended, summary
from slurm_power.slurm.comments import Accounted, CommentField, Comments, NoAccountingError
from slurm_power.slurm.parse import SlurmError

log = logging.getLogger(__name__)

_BATCH = 20
_EVERY_S = 1.0
_CLOCK_SKEW_S = 300


@dataclass(frozen=True)
class _Note:
    label: str
    uid: int
    started_at: float
    line: str


def _is_wanted(config: Config, usage: Usage) -> bool:
    when = config.recorder.sacct_summary
    return config.mode != "off" and (when == "always" or (when == "enforce" and usage.mode == "enforce"))


class Scribe:
    def __init__(self, store: Store, complain: Callable[[Exception], None], stopping: threading.Event) -> None:
        self._store, self._complain, self._stopping = store, complain, stopping
        self._helper = ThreadPoolExecutor(max_workers=1)
        self._batch: tuple[dict[int, float], Future[list[int]]] | None = None
        self._due_s = -math.inf

    def note(self, records: Iterable[Record], config: Config) -> None:
        ended = {r.job_id for r in records if isinstance(r, Usage) and r.has_ended and _is_wanted(config, r)}
        self._store.unsummed.add(ended, time.time(), config.recorder.sacct_delay_s)

    def step(self, config: Config) -> None:
        if self._batch and self._batch[1].done():
            (taken, answer), self._batch = self._batch, None
            self._store.unsummed.remove({raw_id: taken[raw_id] for raw_id in answer.result()})
        if self._batch or time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + _EVERY_S
        taken = self._store.unsummed.take(_BATCH, time.time(), config.recorder.sacct_delay_s)
        notes = {raw_id: note for raw_id in taken if (note := self._note_of(raw_id, config))}
        self._store.unsummed.remove({raw_id: at for raw_id, at in taken.items() if raw_id not in notes})
        if notes:
            comments = Comments(config.slurm.commands())
            self._batch = taken, self._helper.submit(self._deliver, comments, notes, config.recorder)

    def _note_of(self, raw_id: int, config: Config) -> _Note | None:
        records = latest_job(self._store.usage(raw_id))
        if not any(_is_wanted(config, usage) for usage in records):
            return None
        label = self._store.label(raw_id)
        return _Note(label, records[0].uid, records[0].started_at, summary(job_report(label, records, [], {})))

    def _deliver(self, comments: Comments, notes: dict[int, _Note], settings: Recorder) -> list[int]:
        """Return the jobs that need no other try."""
        try:
            jobs, keeps_case = comments.jobs([note.label for note in notes.values()]), comments.keeps_case()
        except NoAccountingError:
            return list(notes)
        done = []
        for raw_id, note in notes.items():
            job = jobs.get(raw_id)
            # Other tools write at the job's end, and simply replace what is there.
            if not job or not job.ended_at or time.time() < job.ended_at + settings.sacct_delay_s:
                continue
            if job.uid != note.uid or job.ended_at < note.started_at - _CLOCK_SKEW_S:
                continue  # It is an earlier job with the same id.
            if self._stopping.wait(60 / settings.sacct_per_minute):
                break
            try:
                _write(comments, job, note.line, settings.sacct_field, keeps_case)
                done.append(raw_id)
            except SlurmError as error:
                self._complain(SlurmError(f"a job's summary has not reached sacct, and is tried again: {error}"))
        return done


def _write(comments: Comments, job: Accounted, line: str, first: CommentField, keeps_case: bool) -> None:
    fields: tuple[CommentField, ...] = (first, "SystemComment")
    for field in dict.fromkeys(fields):
        read_s, before = time.monotonic(), comments.read(job.label, field)
        if after := appended(before, line, keeps_case=keeps_case):
            if after.lower() != before.lower():
                comments.write(job.label, field, after)
                theirs = comments.overwritten(field, after, time.monotonic() - read_s)
                if theirs is not None and theirs.lower() != before.lower():
                    comments.write(job.label, field, theirs)
                    raise SlurmError(
                        f"another tool set job {job.label}'s {field} meanwhile, and that has been put back"
                    )
            return
    log.info("job %s gets no summary in sacct, since other tools use its comments", job.label)
