"""Each attempt's summary: it is saved for the next attempt, sent to the recorder, and printed when a run ends."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec

from slurm_power.history.records import Ending, RunSummary
from slurm_power.job.folder import Progress, RunFolder
from slurm_power.text import counted
from slurm_power.units import format_duration, format_energy

_MAX_GPUS = 10**7
_CAUSES = {"time_limit": "time limit", "preempted": "preemption", "node_fault": "node fault"}
_CAUSES |= dict.fromkeys(("stopped", "lost"), "outside")


def summarize(
    job_id: int, attempt: int, started_at: float, ended_at: float, ending: Ending, progress: Progress | None
) -> RunSummary:
    """The program's times come from another node's clock, so each span is clamped to the attempt's length."""
    seconds = max(0.0, ended_at - started_at)
    summary = RunSummary(job_id=job_id, attempt=attempt, started_at=started_at, seconds=seconds, ending=ending)
    if not progress:
        return summary

    def clamped(span_s: float) -> float:
        return round(min(seconds, max(0.0, span_s)), 3)

    safe_at = max(progress.saved_at, progress.first_step_at)
    is_clean = ending == "finished" or (progress.is_stopping and progress.saved_at_steps == progress.steps)
    unsaved_s = clamped(ended_at - safe_at) if safe_at else None
    return msgspec.structs.replace(
        summary,
        steps=int(progress.steps) if progress.steps > 0 else None,
        flops_per_step=progress.flops_per_step if progress.flops_per_step > 0 else None,
        gpus=int(progress.gpus) if 0 < progress.gpus <= _MAX_GPUS else None,
        startup_s=clamped(progress.first_step_at - started_at) if progress.steps else None,
        blocked_s=clamped(progress.blocked_s),
        lost_s=0.0 if is_clean else unsaved_s,
    )


@dataclass(frozen=True)
class Attempt:
    folder: RunFolder
    summary: RunSummary
    progress: Progress | None
    is_recorded: bool

    @property
    def is_fruitless(self) -> bool:
        """Whether the next attempt will begin where this one did, as far as can be told."""
        ending, progress = self.summary.ending, self.progress or Progress()
        if ending in ("preempted", "stopped", "lost") or progress.saves:
            return False
        return ending in ("hang", "node_fault") or bool(progress.steps and not progress.is_stopping)

    def save(self, *, is_recorded: bool) -> None:
        self.folder.write("summary", {"summary": msgspec.to_builtins(self.summary), "is_recorded": is_recorded})


def earlier_attempts(folder: RunFolder, program: str, job_id: int) -> list[Attempt]:
    """Oldest first."""
    return [attempt for earlier in folder.earlier(program) if (attempt := _load_attempt(earlier, job_id))]


def _load_attempt(folder: RunFolder, job_id: int) -> Attempt | None:
    """An attempt that was killed, or whose node died, has saved no summary. It counts up to its last sign of life."""
    progress, saved = folder.progress(), folder.read("summary")
    try:
        if saved:
            return Attempt(folder, msgspec.convert(saved["summary"], RunSummary), progress, bool(saved["is_recorded"]))
        ended_at = max(os.stat(folder.path / "run.json").st_mtime, progress.at if progress else 0)
        summary = summarize(job_id, folder.attempt, folder.read("run")["started_at"], ended_at, "lost", progress)
    except (OSError, KeyError, TypeError, msgspec.ValidationError):
        return None
    return Attempt(folder, summary, progress, is_recorded=False)


def summary_lines(runs: Sequence[RunSummary], report: dict[str, Any] | None, *, has_gpus: bool) -> Iterator[str]:
    """`runs` ends with this attempt. `report` is the recorder's, whose causes come first, since they name the fault."""
    known = {attempt["attempt"]: attempt["cause"] for attempt in report["attempts"]} if report else {}
    causes = dict.fromkeys(known.get(run.attempt) or _CAUSES.get(run.ending, run.ending) for run in runs[:-1])
    line = counted(runs[-1].attempt, "restart") if runs[-1].attempt else "no restarts"
    if causes:
        line += f" ({', '.join(causes)})"
    if report and report["energy_j"] is not None:
        energy = f"GPU energy about {format_energy(report['energy_j'])}"
        line = f"{energy}; dimmed for {format_duration(report['dimmed_s'])}; {line}"
    elif has_gpus:
        line = f"GPU energy and time dimmed {'not yet reported' if report else 'unknown (no record)'}; {line}"
    yield line
    if any(run.lost_s is not None for run in runs):
        parts = {
            "of unsaved work": sum(run.lost_s or 0 for run in runs),
            "starting again": sum(run.seconds if run.startup_s is None else run.startup_s for run in runs[1:]),
            "between attempts": sum(max(0, b.started_at - a.started_at - a.seconds) for a, b in pairwise(runs)),
            "in saves": sum(run.blocked_s or 0 for run in runs),
        }
        shown = ", ".join(f"{format_duration(seconds)} {what}" for what, seconds in parts.items() if seconds >= 0.05)
        yield f"time lost {format_duration(sum(parts.values()))}" + (f": {shown}" if shown else "")
