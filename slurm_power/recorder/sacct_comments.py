"""Writes a one-line summary of each ended job to a comment in Slurm's accounting, where sacct shows it.

The writes happen on another thread and at a bounded rate, and never harm what other tools have put in the comment.
"""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from slurm_power.config.schema import Config, Recorder
from slurm_power.history.records import Record, Usage
from slurm_power.history.store import Store
from slurm_power.recorder.job_report import job_report, latest_job
from slurm_power.slurm import accounting
from slurm_power.slurm.accounting import AccountedJob, CommentField, NoAccountingError
from slurm_power.slurm.client import Slurm
from slurm_power.slurm.records import SlurmError

log = logging.getLogger(__name__)

_OUR_LINE = re.compile(r" ?slurm-power\([^()]*\)")
_SUBMIT_FILTER_NOTE = re.compile(r"(gpu-power=\S+ )?power-tier=\w+")
# sacctmgr turns quotes into backticks, and a reader of JSON or base64 would choke on anything more.
_PLAIN = re.compile(r"[A-Za-z0-9 _.,;:=%+/@#()!?*<>-]{0,1000}")
_ENCODED = re.compile(r"^\w+\d:\S|[A-Za-z0-9+/=]{40}|^<")  # The first is jobstats' `JS1:`, which has short forms too.
_MAX_NAMED = 3

_BATCH_JOBS = 20
_EVERY_S = 1.0
_CLOCK_SKEW_S = 300


def _summary_line(report: dict[str, Any]) -> str:
    parts = []
    if report["cap_w"] and report["mode"] == "enforce":
        parts.append(f"cap={report['cap_w']}w")
    if report["energy_j"] is not None:
        parts.append(f"energy={report['energy_j'] / 3600:.1f}wh")
    parts.append(f"dimmed={report['dimmed_s']:.0f}s")
    held = [
        "/".join(filter(None, (limit["source"], limit.get("device")))) + f":{limit['seconds']:.0f}s"
        for limit in report["bound_by"]
        if limit["seconds"] >= 1
    ]
    if held or report["busy_share"] is not None:
        parts.append(f"held={_first_few(held, len(held)) or 'none'}")
    lagging = report["lagging"]
    if lags := [f"{g['node']}/gpu{g['index']}:{1 - g['clock_mhz'] / g['others_mhz']:.0%}" for g in lagging["gpus"]]:
        parts.append(f"lag={_first_few(lags, lagging['count'])}")
    if len(report["attempts"]) > 1:
        parts.append(f"attempts={len(report['attempts'])}")
    text = re.sub(r"[^A-Za-z0-9 _.,:=%+/-]", "_", " ".join(parts))
    return f"slurm-power({text})"


def _first_few(items: list[str], count: int) -> str:
    text = ",".join(items[:_MAX_NAMED])
    return f"{text},+{count - _MAX_NAMED}" if count > _MAX_NAMED else text


def append_line(comment: str, line: str, *, keeps_case: bool) -> str | None:
    """The comment with this line in place of any earlier one of ours. None if writing that could harm the rest."""
    theirs = _OUR_LINE.sub("", comment)
    is_case_safe = keeps_case or theirs == theirs.lower() or _SUBMIT_FILTER_NOTE.fullmatch(theirs)
    if not _PLAIN.fullmatch(theirs) or _ENCODED.search(theirs) or not is_case_safe:
        return None
    return f"{theirs} {line}" if theirs else line


class _JobSummary(NamedTuple):
    label: str
    first: Usage
    line: str


def _is_wanted(config: Config, usage: Usage) -> bool:
    when = config.recorder.sacct_summary
    return config.mode != "off" and (when == "always" or (when == "enforce" and usage.mode == "enforce"))


class CommentWriter:
    def __init__(self, store: Store, log_error: Callable[[Exception], None], stopping: threading.Event) -> None:
        self._store, self._log_error, self._stopping = store, log_error, stopping
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._batch: tuple[dict[int, float], Future[list[int]]] | None = None
        self._due_s = -math.inf

    def queue_ended_jobs(self, records: Iterable[Record], config: Config) -> None:
        ended = {r.job_id for r in records if isinstance(r, Usage) and r.has_ended and _is_wanted(config, r)}
        self._store.pending_comments.add(ended, time.time(), config.recorder.sacct_delay_s)

    def step(self, config: Config) -> float:
        """Collect the last batch's result and start the next batch. Return the longest wait for the next step."""
        if self._batch and self._batch[1].done():
            (taken, future), self._batch = self._batch, None
            self._store.pending_comments.remove({raw_id: taken[raw_id] for raw_id in future.result()})
        if self._batch or time.monotonic() < self._due_s:
            return _EVERY_S
        self._due_s = time.monotonic() + _EVERY_S
        taken = self._store.pending_comments.take_due(_BATCH_JOBS, time.time(), config.recorder.sacct_delay_s)
        summaries = {}
        for raw_id in taken:
            records, label = latest_job(self._store.usage(raw_id)), self._store.label(raw_id)
            if any(_is_wanted(config, usage) for usage in records):
                summaries[raw_id] = _JobSummary(label, records[0], _summary_line(job_report(label, records, [], {})))
        self._store.pending_comments.remove({raw_id: at for raw_id, at in taken.items() if raw_id not in summaries})
        if summaries:
            slurm = config.slurm.client()
            self._batch = taken, self._executor.submit(self._write_batch, slurm, summaries, config.recorder)
        return _EVERY_S

    def _write_batch(self, slurm: Slurm, summaries: dict[int, _JobSummary], settings: Recorder) -> list[int]:
        """Return the jobs that need no retry."""
        try:
            jobs = accounting.jobs(slurm, [summary.label for summary in summaries.values()])
            keeps_case = accounting.keeps_case(slurm)
        except NoAccountingError:
            return list(summaries)
        done = []
        for raw_id, summary in summaries.items():
            job = jobs.get(raw_id)
            # Other tools write at the job's end, and simply replace what is there.
            if not job or not job.ended_at or time.time() < job.ended_at + settings.sacct_delay_s:
                continue
            if job.uid != summary.first.uid or job.ended_at < summary.first.started_at - _CLOCK_SKEW_S:
                continue  # It is an earlier job with the same id.
            if self._stopping.wait(60 / settings.sacct_per_minute):
                break
            try:
                _write(slurm, job, summary.line, settings.sacct_field, keeps_case)
                done.append(raw_id)
            except SlurmError as error:
                self._log_error(SlurmError(f"a job's summary has not reached sacct, and is tried again: {error}"))
        return done


def _write(slurm: Slurm, job: AccountedJob, line: str, first: CommentField, keeps_case: bool) -> None:
    """Write to the first field that can take the line, and undo that if another tool wrote there meanwhile."""
    fields: tuple[CommentField, ...] = (first, "SystemComment")
    for field in dict.fromkeys(fields):
        read_s, before = time.monotonic(), accounting.read_comment(slurm, job.label, field)
        if after := append_line(before, line, keeps_case=keeps_case):
            if after.lower() != before.lower():
                accounting.write_comment(slurm, job.label, field, after)
                theirs = accounting.overwritten_comment(slurm, field, after, time.monotonic() - read_s)
                if theirs is not None and theirs.lower() != before.lower():
                    accounting.write_comment(slurm, job.label, field, theirs)
                    raise SlurmError(f"another tool set job {job.label}'s {field} meanwhile; that has been put back")
            return
    log.info("job %s gets no summary in sacct, since other tools use its comments", job.label)
